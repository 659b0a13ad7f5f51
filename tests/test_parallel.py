"""Several ranks train as one process with a larger batch does."""

import pytest
import torch
import torch.nn.functional as F
from crowd import (
    assert_as_one,
    both,
    net,
    noisy_net,
    rank,
    rows,
    sgd_trainer,
    size,
    weights,
)
from forking import on_ranks
from support import assert_same, make_trainer, numbers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    DataLoader,
    TensorDataset,
)

from nbtrain import (
    Batches,
    Callback,
    Every,
    Phase,
    accuracy,
    one_cycle,
)
from nbtrain import callbacks as library
from nbtrain.testing import toy_data

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


def outcome(trainer, run):
    keys = [key for key in run.history if key.startswith(("step/", "train/", "valid/"))]
    return {"weights": weights(trainer), **{key: torch.tensor(list(run.history[key])) for key in keys}}


def masked(count=53):
    """Many targets do not count, so the ranks' batches weigh differently, and some nothing."""
    inputs, labels = toy_data(count)
    labels[::3] = labels[6:12] = labels[24:36] = -100
    return Batches(inputs, labels, batch_size=12 // size())


def loader(**options):
    return DataLoader(TensorDataset(*toy_data(53)), 12 // size(), shuffle=True, **options)


FITS = {
    "plain": lambda: ({}, rows()),
    "accumulated and clipped": lambda: ({"accumulate": 3, "clip": 0.2}, rows()),
    "a rank with no last batch": lambda: ({"accumulate": 2}, rows(51)),
    "ignored targets": lambda: ({}, masked()),
    "ignored targets, accumulated": lambda: ({"accumulate": 2, "clip": 0.2}, masked()),
    "class weights": lambda: ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5, 0.2]))}, rows()),
    "a summed loss": lambda: ({"loss": nn.CrossEntropyLoss(reduction="sum"), "lr": 0.003, "accumulate": 2}, rows()),
    "a loader": lambda: ({}, loader()),
    "its own generator": lambda: ({}, loader(generator=torch.Generator().manual_seed(rank()))),
    "drop_last": lambda: ({}, DataLoader(TensorDataset(*toy_data(57)), 12 // size(), shuffle=True, drop_last=True)),
    "workers": lambda: ({}, loader(num_workers=1)),
    "a list": lambda: ({"accumulate": 2}, list(rows(shuffle=False))),
    "AdamW": lambda: ({"optimizer": None, "optimizer_args": None, "lr": 1e-3, "clip": 0.2}, rows()),
}


def fitted(parallel, names):
    outcomes = {}
    for name in names:
        options, train = FITS[name]()
        trainer = sgd_trainer(parallel, metrics={"acc": accuracy}, **options)
        run = trainer.fit(train, rows(37, 1, shuffle=False), epochs=2, schedule=one_cycle())
        outcomes[name] = outcome(trainer, run)
        if name == "a summed loss":  # totals of 50 samples, in float32
            outcomes[name] = {key: each / 100 if "loss" in key else each for key, each in outcomes[name].items()}
    return outcomes


@both
def test_two_ranks_match_one_process_with_twice_the_batch(parallel):
    assert_as_one(fitted, parallel, list(FITS))


@both
def test_three_ranks_do_too(parallel):
    assert_as_one(fitted, parallel, ["accumulated and clipped", "ignored targets"], size=3)


class Branching(nn.Module):
    """Its extra layer is used by some rows, its last by none, and its two ends share a weight."""

    def __init__(self):
        super().__init__()
        self.table, self.extra, self.never = nn.Embedding(3, 16), nn.Linear(16, 16), nn.Linear(2, 2)
        self.body, self.head = net()[:3], nn.Linear(16, 3)
        self.head.weight = self.table.weight

    def forward(self, inputs):
        hidden, is_rare = self.body(inputs), inputs[:, :1] > 1.2
        return self.head(hidden + is_rare * self.extra(hidden) if is_rare.any() or self.always else hidden)


def special(parallel, kind):
    torch.manual_seed(0)
    if kind == "unused and tied":
        model = Branching()
        model.always = parallel == "fsdp"  # which needs the same layers on every rank
        trainer = sgd_trainer(parallel, model, accumulate=2)
    elif kind == "a step that calls parts":
        model = nn.ModuleDict({"body": net(), "scale": nn.Linear(3, 3)})
        step = lambda model, batch: F.cross_entropy(model["scale"](model["body"](batch[0])), batch[1])  # noqa: E731
        trainer = sgd_trainer(parallel, model, None, step=step)
    elif kind == "an optimizer instance":
        optimizer = torch.optim.SGD([{"params": (model := net())[0].parameters(), "lr": 0.3}], lr=0.1)
        trainer = make_trainer(model, F.cross_entropy, optimizer, parallel=parallel)
    elif kind == "a loss with parameters":
        trainer = make_trainer(
            model := net(),
            loss := Tempered(),
            parallel=parallel,
            optimizer=lambda own: torch.optim.SGD([*own, *loss.parameters()], 0.1),
        )
    elif kind == "phases":
        model = nn.ModuleDict({"a": net(), "b": net(seed=1)})
        step = lambda model, batch: F.cross_entropy(model["a"](batch[0]) + model["b"](batch[0]), batch[1])  # noqa: E731
        phases = {
            name: Phase(step, torch.optim.SGD(model[name].parameters(), 0.1), every=n) for n, name in enumerate("ab", 1)
        }
        trainer = make_trainer(model, None, phases=phases, parallel=parallel, accumulate=2)
    elif kind == "sparse":
        model = nn.Sequential(nn.Embedding(3, 4, sparse=True), nn.Linear(4, 3))
        trainer = make_trainer(model, None, torch.optim.SGD, lr=0.02, step=lambda m, b: F.cross_entropy(m(b[1]), b[1]))
    elif kind == "reentrant":
        step = lambda m, b: F.cross_entropy(checkpoint(m[1:], m[0](b[0]), use_reentrant=True), b[1])  # noqa: E731
        trainer = sgd_trainer(parallel, None, None, step=step, preflight=False)
    else:
        trainer = sgd_trainer(parallel, callbacks=CALLBACKS[kind](), accumulate=2)
    first = outcome(trainer, trainer.fit(rows(51), epochs=3))
    return [first, outcome(trainer, trainer.fit(steps=3))]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.ones(1))

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs * self.heat, targets)


class Vetoes(Callback):
    """Only the last rank objects."""

    def on_backward_begin(self, state):
        return not (state.step == 2 and state.rank == size() - 1)

    def after_backward(self, state):
        return not (state.step == 4 and state.rank == size() - 1)


CALLBACKS = {
    "EMA": lambda: [library.EMA(0.9)],
    "SWA": lambda: [library.SWA(0.2, when=Every(steps=1))],
    "Unfreeze": lambda: [library.Unfreeze("2", "0")],
    "warm-up": lambda: [library.LinearWarmup(6), library.ClipValue(0.05)],
    "penalties": lambda: [library.WeightPenalty(l2=0.01), library.ActivationPenalty("2", l2=0.01)],
    "a penalty of its own": lambda: [
        library.Penalty(lambda model: 0.01 * sum(p.pow(2).sum() for p in model.parameters()))
    ],
    "watchers": lambda: [library.LayerStats(2), library.Recompute("2"), library.Rewind(every=2)],
    "vetoes": lambda: [Vetoes()],
}
SPECIALS = ["unused and tied", "a step that calls parts", "an optimizer instance", "a loss with parameters", "phases"]


@both
def test_models_steps_and_callbacks(parallel):
    kinds = [*SPECIALS, *CALLBACKS, *(["sparse", "reentrant"] if parallel == "ddp" else [])]
    assert_as_one(lambda: {kind: special(parallel, kind) for kind in kinds})


@both
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_and_batch_norm_leave_the_ranks_alike(parallel, precision):
    def program():
        trainer = sgd_trainer(parallel, noisy_net(), precision=precision, lr=0.03, callbacks=[library.SWA(0.5)])
        run = trainer.fit(rows(52), rows(37, 1), epochs=4)
        assert run.history["valid/loss"][-1] < run.history["valid/loss"][0]
        return weights(trainer), numbers(run)

    assert_same(*on_ranks(program))


@both
def test_accumulation_reduces_once_a_step(parallel):
    def program():
        counts = []
        for accumulate in (1, 3):
            trainer = sgd_trainer(parallel, accumulate=accumulate, preflight=False)
            with torch.profiler.profile() as profile:
                trainer.fit(rows(72), steps=2)
            counts.append(sum("reduce" in event.name and event.name.startswith("c10d::") for event in profile.events()))
        return counts

    once, thrice = on_ranks(program)[0]
    assert once == thrice > 0


@both
def test_a_second_trainer_takes_the_model_on(parallel):
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Unflatten(1, (1, 4)), nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3), nn.Flatten()
        )
        sgd_trainer(parallel, model).fit(rows(), epochs=1)
        (trainer := sgd_trainer(parallel, model, nn.CrossEntropyLoss(label_smoothing=0.1))).fit(rows(), epochs=1)
        return weights(trainer)

    assert_as_one(program)


@both
def test_a_language_model_with_its_own_loss(parallel):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0

    def program():
        torch.manual_seed(0)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(20, (18, 8))
        data = {"input_ids": tokens, "labels": tokens.masked_fill(tokens > 13, -100)}
        trainer = sgd_trainer(parallel, model, None, accumulate=2, lr=0.02)
        trainer.fit(Batches(data, batch_size=4 // size()), epochs=1)
        return weights(trainer), model.generate(tokens[:1, :3], max_new_tokens=2, pad_token_id=0)

    assert_as_one(program)
