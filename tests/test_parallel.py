"""Several ranks train as one process with a larger batch does."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from crowd import Shuffling, assert_close, both, net, noisy_net, rank, rows, sgd_trainer, shards, size, weights
from forking import on_ranks
from support import assert_same, make_trainer, numbers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    random_split,
)

from nbtrain import (
    Batches,
    Callback,
    ConfigError,
    DebugCallback,
    EarlyStopping,
    Every,
    Hook,
    Lowest,
    Phase,
    Preflight,
    PreflightError,
    accuracy,
    one_cycle,
)
from nbtrain import callbacks as library
from nbtrain.checkpoint import CheckpointSaver, ModelCheckpointSaver, load_checkpoint
from nbtrain.metrics import WholeSet
from nbtrain.preflight import preflight_check
from nbtrain.testing import toy_data

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


def outcome(trainer, run):
    keys = [key for key in run.history if key.startswith(("step/", "train/", "valid/"))]
    return {"weights": weights(trainer), **{key: torch.tensor(list(run.history[key])) for key in keys}}


def assert_as_one(program, *arguments, size=2):
    everyone = on_ranks(program, *arguments, size=size)
    assert_close(everyone[0], program(*arguments))
    for other in everyone[1:]:
        assert_same(other, everyone[0])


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


class Counted:
    def reset(self):
        self.count = 0

    def update(self, outputs, targets):
        self.count += len(targets)

    def compute(self):
        return self.count


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.samples = list(zip(*toy_data(37, 1)))[rank() :: size()] if is_split else list(zip(*toy_data(37, 1)))

    def __iter__(self):
        return iter(self.samples)


def valid_sets():
    data = TensorDataset(*toy_data(37, 1))
    spread = DistributedSampler(data, size(), rank(), shuffle=False, drop_last=True)
    return {
        "Batches": Batches(*data.tensors, batch_size=4),
        "one batch": Batches(*data.tensors, batch_size=None),
        "loader": DataLoader(data, 5),
        "DistributedSampler": DataLoader(data, 5, sampler=DistributedSampler(data, size(), rank(), shuffle=False)),
        "its batches": DataLoader(data, batch_sampler=BatchSampler(spread, 4, False)),
        "its lists": DataLoader(data, None, sampler=BatchSampler(spread, 4, False)),
        "list": list(DataLoader(data, 6)),
        "stream": DataLoader(Stream(False), 4),
        "split stream": DataLoader(Stream(True), 6),
        "shuffled": DataLoader(data, 5, shuffle=True),
    }


@both
def test_each_of_37_samples_counts_once(parallel):
    def program():
        from sklearn.metrics import f1_score
        from torchmetrics.classification import MulticlassAccuracy

        metrics = {"acc": accuracy, "count": Counted(), "f1": WholeSet(f1_score, average="macro")}
        trainer = sgd_trainer(parallel, metrics={**metrics, "macro": MulticlassAccuracy(3)}, preflight=size() > 1)
        found = {}
        for name, valid in valid_sets().items():
            logs = trainer.fit(rows(), valid, epochs=1).history
            values = trainer.evaluate(valid)
            assert values["count"] == logs["valid/count"][0] == 37 and logs["train/count"][0] == 53, name
            found[name] = {**values, "train/macro": logs["train/macro"][0]}
            if name not in ("split stream", "shuffled"):
                found[name]["predictions"] = trainer.predict(valid)
            trainer = sgd_trainer(parallel, metrics={**metrics, "macro": MulticlassAccuracy(3)}, preflight=False)
        return found

    assert_as_one(program)


class Draws(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand(), index]).float(), index % 3


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("kind", ["shuffled", "workers", "DistributedSampler"])
def test_ranks_get_other_samples_orders_and_random_numbers(kind, seed):
    def program():
        seen, masks, data = [], [], Draws()
        options = (
            {"sampler": DistributedSampler(data, size(), rank())} if kind == "DistributedSampler" else {"shuffle": True}
        )
        train = DataLoader(
            data, 5, num_workers=int(kind == "workers"), generator=torch.Generator().manual_seed(1), **options
        )
        note = DebugCallback("on_batch_begin", lambda state: (seen.append(state.batch[0]), masks.append(torch.rand(1))))
        trainer = make_trainer(net(), seed=seed, callbacks=[note], preflight=False)
        trainer.fit(train, epochs=2)
        return torch.cat(seen), torch.cat(masks), torch.rand(1)

    (first, first_masks, first_after), (second, second_masks, second_after) = on_ranks(program)
    for epoch in (slice(0, 10), slice(10, 20)):
        assert sorted([*first[epoch, 3], *second[epoch, 3]]) == list(range(20))
    assert not first[:10, 3].equal(first[10:, 3])
    assert not (first[:, :3] == second[:, :3]).any() and not (first_masks == second_masks).any()
    assert first_after == second_after  # so a later random_split agrees


@both
@pytest.mark.parametrize("kind", ["list", "generator", "loader", "none"])
def test_uneven_data_never_hangs_and_all_of_it_counts(parallel, kind):
    def program():
        inputs, labels = toy_data(28)
        own = slice(0, 20) if rank() == 0 else slice(20, 20 if kind == "none" else 28)
        batches = list(zip(inputs[own].split(4), labels[own].split(4))) if len(labels[own]) else []
        train = {"list": batches, "loader": DataLoader(TensorDataset(inputs[own], labels[own]), 4)}.get(
            kind, iter(batches)
        )
        trainer = sgd_trainer(parallel, metrics={"count": Counted()}, accumulate=2)
        history = trainer.fit(train, epochs=1).history
        return history["train/count"][0], len(history["step/loss"]), weights(trainer)

    first, second = on_ranks(program)
    assert first[:2] == (20 if kind == "none" else 28, 3)
    assert_same(first, second)


@both
def test_ranks_agree_on_stops_and_clocks(parallel, tmp_path):
    def program():
        found = []
        stop = DebugCallback("on_batch_end", lambda state: state.rank == 1 and state.step == 3 and state.stop("enough"))
        fits = [
            {"epochs": 9, "callbacks": [stop]},
            {"minutes": 0.005, "valid_every": Every(minutes=0.001)},
            {"epochs": 50, "lr": 2.0, "callbacks": [EarlyStopping(patience=1, restore_best=True)]},
        ]
        trainer = sgd_trainer(parallel, dir=tmp_path)
        for arguments in fits:
            run = trainer.fit(rows(), rows(37, 1), **arguments)
            found.append((run.status, run.reason, numbers(run), run.best.step, run.last.step, weights(trainer)))
        trainer.fit(epochs=1, lr=0.01, start=trainer.runs[1].best)
        return found, weights(trainer), trainer.lr_find(rows(), steps=12).losses

    first, second = on_ranks(program)
    assert_same(first, second)
    assert first[0][0][:2] == ("stopped", "enough") and first[0][0][4] == 3 and "early stopping" in first[0][2][1]


@both
def test_only_rank_0_shows_and_writes(parallel, tmp_path):
    def program():
        import contextlib
        import io

        model = net()
        hook = Hook(Every(steps=2), ModelCheckpointSaver(CheckpointSaver(tmp_path / f"by-{rank()}.ckpt"), model))
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            trainer = sgd_trainer(parallel, model, dir=tmp_path / "run", progress="text", callbacks=[hook])
            trainer.fit(rows(), steps=2)
        return shown.getvalue(), weights(trainer), type(model), model(torch.ones(1, 4)).detach()

    first, second = on_ranks(program)
    assert "finished" in first[0] and not second[0] and first[2] is nn.Sequential and first[3].equal(second[3])
    assert [file.name for file in tmp_path.glob("*.ckpt")] == ["by-0-2.ckpt"]
    assert_same(dict(load_checkpoint(tmp_path / "by-0-2.ckpt")["model"]), first[1])


@both
def test_the_preflight_runs_once(parallel):
    def program():
        calls = []
        own = preflight_check(lambda data, context: not calls.append(rank()), name="own")
        trainer = sgd_trainer(parallel, net(seed=rank()), preflight=Preflight.default().add_check(own))
        report = trainer.fit(rows(), rows(37, 1), steps=1).preflight
        assert not [result for result in report if "crashed" in result.message]
        return calls, {result.name: result.status for result in report}

    (first, report), (second, same) = on_ranks(program)
    assert (first, second) == ([0], []) and report == same
    assert report["ranks_agree"] == report["data_split"] == report["no_nan_values"] == "passed"
    assert report["training_step"] == ("passed" if parallel == "ddp" else "skipped")


def test_the_preflight_can_run_a_step_that_talks_to_other_ranks():
    def step(model, batch):
        dist.all_reduce(total := batch[0].mean())
        return F.cross_entropy(model(batch[0] - total / dist.get_world_size()), batch[1])

    report = on_ranks(lambda: sgd_trainer("ddp", None, None, step=step).fit(rows(51), rows(37, 1), epochs=1).preflight)[
        0
    ]
    assert report["training_step"].status == "passed"


class FromFile(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor(np.load(self.path)[index]) + torch.rand(()), index % 3


def test_data_of_the_ranks_own_is_all_used_and_a_copy_is_not_mistaken_for_it(tmp_path):
    inputs, labels = toy_data(100)
    for name, own in {
        "shard0": inputs[:20],
        "shard1": inputs[20:40],
        "copy0": inputs[:20],
        "copy1": inputs[:20],
    }.items():
        np.save(tmp_path / name, own.numpy())

    def program():
        halves = [
            Batches(inputs[part][rank() :: 2], labels[part][rank() :: 2], batch_size=4)
            for part in (slice(80), slice(80, 100))
        ]
        files = [
            DataLoader(FromFile(tmp_path / f"{kind}{rank()}.npy"), 4, num_workers=workers)
            for kind, workers in (("shard", 0), ("shard", 1), ("copy", 0))
        ]
        trainer = sgd_trainer("ddp", metrics={"count": Counted()})
        counts = [
            trainer.fit(data, halves[1], epochs=1).history["train/count"][0]
            for data in (halves[0], *files, Shuffling())
        ]
        own = Batches(inputs[:19] if rank() == 0 else inputs[19:30], batch_size=4)
        return counts, trainer.predict(own, step=lambda model, batch: batch)

    counts, predictions = on_ranks(program)[0]
    assert counts == [80, 40, 40, 20, 52] and predictions.equal(inputs[:30])


@both
def test_values_that_each_rank_logs_for_itself_lead_to_one_decision(parallel, tmp_path):
    def program():
        log = DebugCallback("on_valid_end", lambda state: state.log("mine", state.epoch * (-1) ** state.rank))
        saver = ModelCheckpointSaver(CheckpointSaver(tmp_path / "best.ckpt"), model := net())
        plateau, stopping = (
            library.ReduceOnPlateau("mine", mode="min", patience=1),
            EarlyStopping("mine", 3, mode="min", restore_best=True),
        )
        trainer = sgd_trainer(parallel, model, callbacks=[log, Hook(Lowest("mine"), saver), plateau, stopping])
        run = trainer.fit(rows(), rows(37, 1), epochs=9)
        return run.reason, run.events, weights(trainer)

    first, second = on_ranks(program)
    assert_same(first, second)
    assert {event["kind"] for event in first[1]} == {"plateau", "restore"}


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


def split_by_each_rank():
    parts = random_split(TensorDataset(*toy_data(60)), [40, 20], torch.Generator().manual_seed(rank()))
    return sgd_trainer("ddp").fit(*(DataLoader(part, 4) for part in parts), epochs=1)


@pytest.mark.parametrize(
    ("program", "kind", "words"),
    [
        (
            lambda: sgd_trainer("ddp", nn.Linear(4, 3 + rank())).fit(rows(), epochs=1),
            PreflightError,
            "float32[4, 4] on rank 1",
        ),
        (lambda: sgd_trainer("fsdp", nn.Linear(4, 3 + rank())), ConfigError, "different models"),
        (
            lambda: sgd_trainer("ddp", preflight=False).fit(rows(), epochs=1 + rank()),
            PreflightError,
            "epochs is 1 on rank 0",
        ),
        (split_by_each_rank, PreflightError, "Seed the split"),
        (lambda: sgd_trainer("ddp", nn.LazyLinear(3)), ConfigError, "lazy"),
        (
            lambda: sgd_trainer("ddp").fit(Batches(torch.rand(9, 4), [7] * 9, batch_size=3), epochs=1),
            PreflightError,
            "label",
        ),
        (
            lambda: sgd_trainer("ddp").evaluate(rows()) if rank() else sgd_trainer("ddp").predict(rows()),
            ConfigError,
            "different ways",
        ),
    ],
)
def test_mistakes_are_explained_on_every_rank(program, kind, words):
    for error in on_ranks(program, may_fail=True):
        assert isinstance(error, kind) and words in str(error)


def test_weights_that_drift_apart_are_noticed():
    meddle = DebugCallback("after_step", lambda state: state.model[0].bias.data.add_(0.01 * state.rank))
    errors = on_ranks(lambda: sgd_trainer("ddp", callbacks=[meddle]).fit(rows(), epochs=1), may_fail=True)
    assert all("Rank 1 no longer has the same 0." in str(error) for error in errors)


@both
def test_rates_that_drift_apart_are_noticed(parallel):
    meddle = DebugCallback("after_step", lambda state: state.lr_scale.update(mine=1 / (1 + state.rank)))
    errors = on_ranks(lambda: sgd_trainer(parallel, callbacks=[meddle]).fit(rows(), epochs=1), may_fail=True)
    assert all("no longer have the same rates: [0.05], [0.1]" in str(error) for error in errors)


class Experts(nn.ModuleList):
    def forward(self, inputs):
        return self[rank()](inputs)


@shards
def test_sharded_ranks_that_run_different_blocks_are_refused():
    program = lambda: sgd_trainer("fsdp", Experts([nn.Linear(4, 3), nn.Linear(4, 3)])).predict(rows(shuffle=False))  # noqa: E731
    assert all("different blocks" in str(error) for error in on_ranks(program, may_fail=True))


def test_a_trainer_can_stay_out_and_a_program_can_bring_its_own_group():
    def program():
        dist.init_process_group("gloo")
        alone = sgd_trainer(False, seed=rank())
        alone.fit(rows(), epochs=1 + rank())
        with warnings.catch_warnings(action="error"):
            together = sgd_trainer("auto", alone.model, preflight=False)
            together.fit(rows(), epochs=1)
        return alone.world_size, together.world_size, together.rank, weights(together)

    first, second = on_ranks(program)
    assert (first[:3], second[:3]) == ((1, 2, 0), (1, 2, 1))
    assert_same(first[3], second[3])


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
