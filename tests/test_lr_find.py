import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Batches, Callback, ConfigError, Phase, Trainer, TrainingError
from nbtrain.callbacks import EMA, ActivationPenalty, LayerStats, Mixup, Rewind, WeightPenalty
from nbtrain.testing import same_weights, toy_data, toy_model


class Counting:
    "Data that keeps its own place."

    def __init__(self):
        self.batches, self.passes = list(Batches(*toy_data(), batch_size=16)), 0

    def __iter__(self):
        self.passes += 1
        return ((x + self.passes, y) for x, y in self.batches)

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Jitter(Callback):
    def __init__(self):
        self.generator, self.batches, self.steps = np.random.default_rng(0), 0, 0

    def on_batch_begin(self, state, batch):
        self.batches += 1
        return batch[0] + self.generator.normal() / self.batches + random.random() / 10, batch[1]

    def after_step(self, state):
        self.steps += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def loader(**options):
    generator = torch.Generator().manual_seed(1)
    return DataLoader(TensorDataset(*toy_data()), batch_size=16, shuffle=True, generator=generator, **options)


CASES = {
    "batches": (lambda: Batches(*toy_data(), batch_size=16, shuffle=True), {}),
    "own generator, accumulation": (loader, {"accumulate": 2, "clip": 1.0}),
    "persistent workers": (lambda: loader(num_workers=1, persistent_workers=True), {}),
    "own place": (Counting, {}),
    "fp16, rates by module": (loader, {"precision": "fp16", "lr": {"0": 1e-4, "*": 1e-2}}),
    "momentum": (loader, {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_leaves_no_trace(case, tmp_path):
    make_data, options = CASES[case]
    results = []
    for looks in (False, True):
        torch.manual_seed(0), random.seed(0)
        train, jitter = make_data(), Jitter()
        trainer = Trainer(toy_model(), F.cross_entropy, callbacks=[jitter], progress=False, **options)
        for budget in ({"epochs": 1}, {"steps": 2} if case != "own place" else {"epochs": 1}, {"epochs": 1}):
            assert not looks or len(trainer.lr_find(train, steps=12).losses) >= 10
            run = trainer.fit(train, **budget)
        results.append((trainer.model, run.history["step/loss"], run.history["step/lr"], jitter.steps, random.random()))
    assert same_weights(results[0][0], results[1][0]) and results[0][1:] == results[1][1:]


def test_the_library_of_callbacks_is_left_as_it_was():
    results = []
    for looks in (False, True):
        callbacks = [Mixup(), EMA(), LayerStats(), Rewind(), WeightPenalty(l2=1e-3), ActivationPenalty("2", l1=1e-3)]
        trainer = Trainer(toy_model(), F.cross_entropy, callbacks=callbacks, seed=0, progress=False)
        for _ in range(2):
            assert not looks or len(trainer.lr_find(loader(), high=0.1, steps=12).losses) == 12
            assert not any(module._forward_hooks for module in trainer.model.modules())
            run = trainer.fit(loader(), [toy_data(seed=1)], epochs=1)
        results.append((trainer.model, run.history["valid/loss"]))
    assert same_weights(results[0][0], results[1][0]) and results[0][1] == results[1][1]


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_modes_gradients_and_the_folder_are_untouched_however_it_ends(error, tmp_path):
    model, calls = toy_model().eval(), []
    model.register_buffer("calls", torch.zeros(()), persistent=False)

    def step(model, batch):
        calls.append(model.training)
        model.calls += 1
        if error and len(calls) == 8:
            raise error
        return F.cross_entropy(model(batch[0]), batch[1])

    model.to(DEVICE)[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    trainer = Trainer(model, step=step, dir=tmp_path / "runs", progress=False)
    group, streams = trainer.optimizer.param_groups[0], torch.get_rng_state()
    if error:
        with pytest.raises((TrainingError, KeyboardInterrupt)):
            trainer.lr_find(loader())
    else:
        trainer.lr_find(loader(), steps=20)
    assert all(calls) and not model.training and model.calls == 0 and same_weights(model, toy_model())
    assert model[0].weight.grad is gradient and (gradient == 1).all() and model[4].weight.grad is None
    assert trainer.optimizer.param_groups[0] is group and group["lr"] == 1e-3 and not trainer.optimizer.state
    assert torch.equal(streams, torch.get_rng_state()) and not trainer.runs and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("scale", [1, 30])
def test_the_suggestion_is_below_the_known_limit_of_a_quadratic(scale):
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0)) * scale
    limit = 2 / torch.linalg.eigvalsh(2 * x.T @ x / len(x)).max().item()  # above it, gradient descent diverges
    model, train = nn.Linear(4, 1, bias=False), [(x, x.sum(1, keepdim=True))]
    nn.init.zeros_(model.weight)
    sweep = Trainer(model, F.mse_loss, torch.optim.SGD, progress=False).lr_find(train, high=100)
    assert limit / 100 < sweep.suggestion < limit / 2 and len(sweep.losses) < 100  # it stopped at the explosion
    axes = sweep.plot().axes[0]
    assert axes.get_xscale() == "log" and axes.get_ylim()[1] < 2 * sweep.losses[0]
    assert f"lr={sweep.suggestion:g}" in sweep._repr_html_()


def test_a_loss_that_does_not_fall_suggests_nothing():
    trainer = Trainer(toy_model(), F.cross_entropy, seed=0, progress=False)
    sweep = trainer.lr_find(loader(), low=1e-12, high=1e-10, steps=50)
    assert sweep.suggestion is None and "did not fall" in repr(sweep) and sweep.plot().axes
    assert sweep.losses == trainer.lr_find(loader(), low=1e-12, high=1e-10, steps=50).losses


def test_what_it_refuses():
    trainer, model = Trainer(toy_model(), F.cross_entropy), toy_model()
    phases = {"one": Phase(lambda model, batch: model(batch[0]).sum(), torch.optim.SGD(model.parameters()))}
    for who, train, options, words in [
        (trainer, loader(), {"low": 1.0, "high": 0.1}, "below its high"),
        (trainer, loader(), {"low": 0}, "above zero"),
        (trainer, iter(loader()), {}, "use up"),
        (trainer, toy_data(), {}, "Batches"),
        (Trainer(nn.LazyLinear(3), F.cross_entropy), loader(), {}, "lazy"),
        (Trainer(model, phases=phases), loader(), {}, "phases"),
    ]:
        with pytest.raises(ConfigError, match=words):
            who.lr_find(train, **options)


def test_bad_data_is_not_taken_for_a_high_rate():
    x, y = toy_data()
    x[90] = math.nan
    train = Batches(x, y, batch_size=16)
    with pytest.raises(TrainingError) as caught:
        Trainer(toy_model(), F.cross_entropy).lr_find(train)
    assert 90 in caught.value.samples
    assert Trainer(toy_model(), F.cross_entropy, on_nonfinite="skip", seed=0).lr_find(train).suggestion
