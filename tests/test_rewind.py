"""`Rewind`: back to a good state, a bounded number of times, and exactly so after a resume."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers
from torch import nn

from nbtrain import Batches, Callback, ConfigError, NonFiniteError, Phase, cosine
from nbtrain.base.copies import clone
from nbtrain.callbacks.rewind import Rewind
from nbtrain.testing import toy_model


class Scale(Callback):
    """Multiplies the loss by `factors[step]`."""

    def __init__(self, factors):
        self.factors = factors

    def after_losses(self, state, losses):
        return {"loss": losses["loss"] * self.factors.get(state.step, 1)}


class Watch(Callback):
    def __init__(self):
        self.learned, self.samples = {}, []

    def on_batch_end(self, state):
        if state.settled:
            self.learned[state.step] = clone([state.model.state_dict(), state.optimizer.state_dict()["state"]])
        self.samples.append(list(map(int, state.samples)))


def fit(*callbacks, steps=30, schedule=None, **options):
    trainer = make_trainer(preflight=False, **options)
    return trainer, trainer.fit(batches(), steps=steps, schedule=schedule, callbacks=callbacks)


def kinds(run):
    return [event["kind"] for event in run.events]


@pytest.mark.parametrize("factor", [math.nan, 1e3])
@pytest.mark.parametrize(
    "options", [{}, {"on_nonfinite": "skip"}, {"on_nonfinite": "ignore"}, {"accumulate": 2}], ids=str
)
def test_it_goes_back_and_passes_over_the_batches(factor, options):
    watch, plain = Watch(), Watch()
    trainer, run = fit(Scale({17: factor}), Rewind(every=5), watch, **options)
    fit(plain, **options)
    assert kinds(run) == ["rewind"] and "back to step 10" in run.events[0]["message"]
    assert_same(watch.learned[18], plain.learned[10])
    assert watch.samples == plain.samples and run.status == "finished"
    assert run.history["step/lr"][16] == 1e-3 and run.history["step/lr"][18] == 5e-4
    assert trainer.fit(steps=1).history["step/lr"] == [1e-3]


def test_a_kept_state_can_be_gone_back_to_twice():
    trainer, _ = fit(Scale({11: math.nan, 14: math.nan}), Rewind(every=5), steps=15)
    assert_same(learned(trainer), learned(fit(steps=5)[0]))


def test_back_to_the_start_clears_the_optimizer():
    trainer, _ = fit(Scale({3: math.nan}), Rewind(), steps=4)
    assert_same(learned(trainer), learned(make_trainer()))


@pytest.mark.parametrize("factor", [1.0, 0.1])
def test_the_rate_is_lowered_under_a_schedule(factor):
    _, plain = fit(schedule=cosine())
    _, run = fit(Scale({8: math.nan, 15: math.nan}), Rewind(every=5, lr_factor=factor), schedule=cosine())
    assert run.history["step/lr"][20] == pytest.approx(plain.history["step/lr"][20] * factor**2)


def test_a_calm_fit_is_not_touched():
    (watched, run), (plain, _) = fit(Rewind(every=5), steps=200, lr=0.03), fit(steps=200, lr=0.03)
    assert not run.events and not run.last["callbacks"]["Rewind"]["kept"]
    assert_same(learned(watched), learned(plain))


def test_when_it_is_used_up():
    faults = Scale(dict.fromkeys([8, 14, 20, 25], math.nan))
    with pytest.raises(NonFiniteError, match="gone back 2 times") as caught:
        fit(faults, Rewind(times=2))
    assert caught.value.step == 20 and kinds(caught.value.run) == ["rewind"] * 2
    assert kinds(fit(faults, Rewind(times=2), on_nonfinite="skip")[1]) == ["rewind", "rewind", "skip", "skip"]
    with pytest.warns(UserWarning, match="may not again"):
        assert kinds(fit(Scale({8: 1e3, 20: 1e3, 25: 1e6}), Rewind(times=1))[1]) == ["rewind", "spike"]


def test_spikes_can_be_left_alone():
    assert not fit(Scale({17: 1e3}), Rewind(spike=None))[1].events


def test_an_update_that_overflows_is_neither_kept_nor_fatal():
    _, run = fit(Scale({12: 1e25}), Rewind(every=4, spike=None))
    assert kinds(run) == ["rewind"] and "overflowed" in run.events[0]["message"] and run.status == "finished"


def test_expected_fp16_overflows_use_no_rewind():
    _, run = fit(Scale(dict.fromkeys(range(30), 100)), Rewind(every=5), precision="fp16")
    assert set(kinds(run)) == {"overflow"}


@pytest.mark.parametrize("rate", [1.08, 3.0])
def test_a_run_that_diverges_finishes_well(rate):
    def attempt(*callbacks):
        torch.manual_seed(0)
        x = torch.randn(512, 2)
        data = Batches(x, x.sum(1, keepdim=True), batch_size=256, shuffle=True)
        trainer = make_trainer(nn.Linear(2, 1), F.mse_loss, torch.optim.SGD, lr=rate, preflight=False)
        trainer.fit(data, steps=400, callbacks=callbacks)
        return trainer.evaluate(data)["loss"]

    with pytest.raises(NonFiniteError, match="like divergence"):
        attempt()
    assert attempt(Rewind()) < 1e-6


@pytest.mark.parametrize("step", [3, 11, 12, 19, 20, 21, 26])
@pytest.mark.parametrize("on_disk", [True, False])
def test_it_resumes_exactly(step, on_disk, tmp_path):
    def callbacks(pause):
        return [Scale({11: math.nan, 18: 7, 19: 7, 20: 7}), Rewind(every=4), PauseAt(pause)]

    whole, run = fit(*callbacks(None), schedule=cosine())
    assert [event["step"] for event in run.events] in ([11, 20], [11, 21])  # a spike that takes some steps to tell
    options = {"dir": tmp_path, "resume": True} if on_disk else {}
    trainer = make_trainer(preflight=False, **options)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches(), steps=30, schedule=cosine(), callbacks=callbacks(step))
    trainer, resumed = fit(*callbacks(None), schedule=cosine(), **options) if on_disk else (trainer, trainer.resume())
    assert_same(learned(trainer), learned(whole))
    assert numbers(resumed) == numbers(run) and resumed.events == run.events


def test_each_fit_has_its_own_rewinds():
    trainer = make_trainer(preflight=False, callbacks=[Scale({5: math.nan, 15: math.nan}), Rewind(times=1)])
    assert [kinds(trainer.fit(batches(), steps=10)) for _ in range(2)] == [["rewind"]] * 2
    assert "back to step 10" in trainer.runs[-1].events[0]["message"]


def test_a_lazy_model():
    _, run = fit(Scale({8: math.nan}), Rewind(), model=nn.LazyLinear(3))
    assert kinds(run) == ["rewind"] and "back to step 1," in run.events[0]["message"]


@pytest.mark.parametrize("factor", [math.nan, 1e3])
def test_with_phases(factor):
    model = nn.ModuleDict({"a": toy_model(), "b": toy_model()})
    phases = {
        name: Phase(
            lambda model, batch, name=name: F.cross_entropy(model[name](batch[0]), batch[1]), optimizer, every=n
        )
        for name, n, optimizer in zip(model, (1, 2), (torch.optim.Adam(part.parameters()) for part in model.values()))
    }
    _, run = fit(Scale({16: factor}), Rewind(every=5), model=model, loss=None, phases=phases)
    assert kinds(run) == ["rewind"] and run.status == "finished"


@pytest.mark.parametrize("wrong", [{"times": 0}, {"every": 1.5}, {"lr_factor": 2}, {"lr_factor": 0}, {"spike": -1}])
def test_arguments_that_cannot_work(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Rewind(**wrong)
