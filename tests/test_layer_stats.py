"""`LayerStats`: the right numbers, no effect on the fit, and no hook left behind."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import PauseAt, assert_same, batches, learned, make_trainer
from torch import nn

from nbtrain import Batches, ConfigError, DebugCallback, TrainingError
from nbtrain.callbacks.layer_stats import LayerStats
from nbtrain.testing import toy_data, toy_model


def fit(model, *callbacks, data=None, steps=12, **options):
    trainer = make_trainer(model, preflight=False, **options)
    return trainer, trainer.fit(data or batches(), data or batches(seed=1), steps=steps, callbacks=callbacks)


def has_hooks(model):
    return any(module._forward_hooks for module in model.modules())


def test_the_numbers_are_those_worked_out_by_hand():
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)), toy_data(32)
    model[0].bias.data[:2] = -100
    hidden = model[0](x).detach()
    gradient = torch.cat(
        [each.flatten() for each in torch.autograd.grad(F.cross_entropy(model(x), y), model[2].parameters())]
    )
    before = nn.utils.parameters_to_vector(model[2].parameters()).detach()
    fit(model, stats := LayerStats(), data=[(x, y)], steps=1, optimizer=torch.optim.SGD, lr=0.01)
    assert stats["mean"]["0"][0] == pytest.approx(hidden.mean().item())
    assert stats["std"]["1"][0] == pytest.approx(hidden.relu().std(correction=0).item())
    assert stats["dead"] == {"1": [(hidden <= 0).all(0).float().mean().item()]} and stats["dead"]["1"][0] >= 0.25
    assert stats["gradient"]["2"][0] == pytest.approx(gradient.norm().item())
    assert stats["update"]["2"][0] == pytest.approx((0.01 * gradient.norm() / before.norm()).item(), rel=0.01)


def test_the_units_of_a_convolution_are_its_channels():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))
    model[1].bias.data = torch.tensor([-100.0, 9, 9, 9])
    fit(model, stats := LayerStats(), steps=1)
    assert stats["dead"]["2"] == [0.25]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip": 0.1}, {"precision": "bf16"}], ids=str)
def test_it_changes_nothing(options):
    watched, run = fit(toy_model(), stats := LayerStats(every=5), **options)
    assert_same(learned(watched), learned(fit(toy_model(), **options)[0]))
    assert list(stats["update"]["4"].steps) == [1, 6, 11] and not stats.findings() and not run.events


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("hook", ["on_batch_begin", "after_outputs", "after_backward", "after_step"])
def test_hooks_are_removed_however_the_fit_ends(hook, error):
    model = toy_model()
    with pytest.raises((KeyboardInterrupt, TrainingError)):
        fit(model, LayerStats(every=1), PauseAt(3, hook, error))
    assert not has_hooks(model)


def test_hooks_are_there_for_sampled_steps_only():
    model, seen = toy_model(), []
    look = DebugCallback("after_outputs", lambda state: seen.append((state.training, has_hooks(model))))
    fit(model, LayerStats(every=4), look, steps=5)
    assert [hooked for training, hooked in seen if training] == [True, False, False, False, True]
    assert not any(hooked for training, hooked in seen if not training)


def test_a_skipped_step_is_not_sampled():
    x, y = toy_data(24)
    x[9] = math.nan
    stats = LayerStats(every=1)
    make_trainer(on_nonfinite="skip", preflight=False).fit(Batches(x, y, batch_size=8), epochs=1, callbacks=[stats])
    assert all(list(series.steps) == [1, 3] for series in stats.history.values())


def test_it_resumes(tmp_path):
    fit(toy_model(), whole := LayerStats(every=3))
    with pytest.raises(KeyboardInterrupt):
        fit(toy_model(), LayerStats(every=3), PauseAt(5), dir=tmp_path, resume=True)
    fit(toy_model(), resumed := LayerStats(every=3), PauseAt(None), dir=tmp_path, resume=True)
    assert dict(resumed.history) == dict(whole.history)


def test_findings():
    torch.manual_seed(0)
    chain = nn.Sequential(*(part for _ in range(14) for part in (nn.Linear(4, 4), nn.Sigmoid())), nn.Linear(4, 3))
    assert "Almost no gradient reaches layers 0 (" in fit(chain, LayerStats(every=2))[1].summary()
    assert "Lower the rate" in fit(toy_model(), LayerStats(every=1), lr=3.0, steps=4)[1].summary()
    assert "hardly move" in fit(toy_model(), LayerStats(), lr=1e-10)[1].summary()
    x, y = toy_data()
    squashed = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    summary = fit(squashed, LayerStats(), data=Batches(x * 1e5, y, batch_size=8))[1].summary()
    assert "very large in layer 0" in summary and "saturated in layer 1" in summary


@pytest.mark.cpu_only
def test_chosen_layers_and_outputs_that_are_not_one_tensor():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn, self.head = nn.Embedding(9, 4, sparse=True), nn.GRU(4, 4), toy_model()

        def forward(self, tokens):
            return self.head(self.rnn(self.embed(tokens).transpose(0, 1))[1][0])

    data = [(torch.arange(32).view(8, 4) % 9, toy_data(8)[1])]
    fit(Model(), stats := LayerStats(layers=["embed", "r*", "head"]), data=data, optimizer=torch.optim.SGD)
    assert list(stats["std"]) == list(stats["update"]) == ["embed", "rnn", "head"]
    with pytest.raises(ConfigError, match="Did you mean 'head'"):
        fit(Model(), LayerStats(layers="haed"), data=data)


def test_the_plot_and_the_panel():
    stats = LayerStats(every=2)
    assert stats.panel(None) is None
    with pytest.raises(ConfigError, match="nothing to plot"):
        stats.plot()
    fit(toy_model(), stats)
    for figure in (stats.plot(), stats.panel(None)):
        assert [len(axes.lines) for axes in figure.axes[:5]] == [5, 5, 1, 3, 3]
        assert list(figure.axes[3].lines[0].get_ydata()) == list(stats["gradient"]["0"])


@pytest.mark.parametrize("layers, expected", [("*", ["0", "1"]), ("0.*", ["0.0", "0.1"]), ("", ["model"])])
def test_layers_are_named_as_for_the_other_callbacks(layers, expected):
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)), nn.Linear(4, 3))
    fit(model, stats := LayerStats(layers=layers), steps=1)
    assert list(stats["std"]) == expected
