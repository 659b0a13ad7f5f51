"""Nothing non-finite gets in."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers
from torch import nn

from nbtrain import (
    Batches,
    Callback,
    Checkpoints,
    Every,
    NonFiniteError,
    Phase,
    accuracy,
    load_checkpoint,
    load_run,
)
from nbtrain.testing import same_weights, toy_data, toy_model

NAN, INF = math.nan, math.inf


def spoiled(*rows):
    x, y = toy_data(48)
    x[list(rows), 0] = NAN
    return Batches(x, y, batch_size=8)


def guarded(*arguments, **options):
    return make_trainer(*arguments, preflight=False, **options)


class Spoil(Callback):
    """Spoils the loss, or its gradient alone, at `steps`."""

    def __init__(self, steps, how):
        self.steps, self.how = steps, how

    def after_losses(self, state, losses):
        if state.training and state.step in self.steps:
            return {"loss": self.how(losses["loss"])}


def nan_loss(loss):
    return loss * NAN


def infinite_loss_with_finite_gradient(loss):
    return loss + INF


def nan_gradient(loss):
    return loss + (loss * 0).sqrt()


def huge_gradient(loss):
    return loss + 1e25 * (loss - loss.detach())


@pytest.mark.parametrize("how", [nan_loss, infinite_loss_with_finite_gradient, nan_gradient])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip": 1.0}, {"precision": "bf16"}], ids=str)
def test_raise_leaves_and_saves_the_last_good_step(how, options, tmp_path):
    good, trainer = guarded(**options), guarded(dir=tmp_path, **options)
    good.fit(batches(48), steps=4)
    with pytest.raises(NonFiniteError) as caught:
        trainer.fit(batches(48), steps=9, callbacks=[Spoil([4], how)])
    assert_same(learned(trainer), learned(good))
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    saved = load_checkpoint(caught.value.run.last.path)
    assert caught.value.step == saved["step"] == 4 and caught.value.run.status == "failed"
    assert_same(dict(saved["model"]), dict(good.model.state_dict()))


@pytest.mark.parametrize("row", [0, 20, 28])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batchnorm_is_unharmed_whichever_batch_of_a_step_fails(row, precision):
    good, trainer = (guarded(accumulate=2, precision=precision) for _ in range(2))
    if row:
        good.fit(spoiled(), steps=1)
    with pytest.raises(NonFiniteError):
        trainer.fit(spoiled(row), epochs=1)
    assert_same(learned(trainer), learned(good))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_after_the_data_is_repaired_the_fit_resumes_as_if_it_had_been_good(precision):
    data, good, trainer = spoiled(20), guarded(precision=precision), guarded(precision=precision)
    with pytest.raises(NonFiniteError):
        trainer.fit(data, epochs=2)
    for part, sound in zip(data.columns, toy_data(48), strict=True):
        part.copy_(sound)
    assert numbers(trainer.resume()) == numbers(good.fit(spoiled(), epochs=2))
    assert_same(learned(trainer), learned(good))


def test_buffers_that_are_replaced_or_belong_to_the_loss():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(()))

        def forward(self, x, y=None):
            self.level = 0.9 * self.level + 0.1 * x.detach().mean()
            return x if y is None else F.cross_entropy(x - self.level, y)

    model, loss = nn.Sequential(Running(), toy_model()), Running()
    run = guarded(model, loss, on_nonfinite="skip").fit(spoiled(20), epochs=1)
    assert len(run.events) == 1 and model[0].level.isfinite() and loss.level.isfinite()


def test_skip_is_the_fit_without_that_batch(tmp_path, capsys):
    def trainer(**options):
        return guarded(nn.Sequential(*toy_model()[:3], toy_model()[4]), metrics={"acc": accuracy}, **options)

    skipping, without = trainer(on_nonfinite="skip", dir=tmp_path, progress="text"), trainer()
    run = skipping.fit(spoiled(20), epochs=1)
    clean = without.fit([batch for number, batch in enumerate(spoiled()) if number != 2], epochs=1)
    assert_same(learned(skipping), learned(without))
    assert all(run.history[key] == clean.history[key] for key in ("train/loss", "train/acc"))
    assert [(event["kind"], event["step"]) for event in load_run(run.dir).events] == [("skip", 2)]
    assert "sample 20" in capsys.readouterr().out and "sample 20" in run.summary()


def test_skip_raises_after_a_streak_and_only_then():
    run = guarded(on_nonfinite="skip").fit(batches(), steps=21, callbacks=[Spoil({*range(1, 20)} - {10}, nan_loss)])
    assert run.status == "finished" and len(run.events) == 18
    with pytest.raises(NonFiniteError, match="10 steps in a row"):
        guarded(on_nonfinite="skip").fit(batches(), steps=20, callbacks=[Spoil(range(2, 20), nan_loss)])


@pytest.mark.parametrize("step", [2, 3, 4])
def test_skipping_resumes_exactly(step, tmp_path):
    whole, first, second = (
        guarded(on_nonfinite="skip", **options) for options in ({}, *[{"dir": tmp_path, "resume": True}] * 2)
    )
    with pytest.raises(KeyboardInterrupt):
        first.fit(spoiled(20, 30), epochs=2, callbacks=[PauseAt(step)])
    run, resumed = (
        whole.fit(spoiled(20, 30), epochs=2),
        second.fit(spoiled(20, 30), epochs=2, callbacks=[PauseAt(None)]),
    )
    assert_same(learned(second), learned(whole))
    assert numbers(resumed) == numbers(run) and resumed.events == run.events


def test_ignore_turns_the_guard_off():
    trainer = guarded(on_nonfinite="ignore")
    assert trainer.fit(spoiled(20), epochs=1).status == "finished" and trainer.model[0].weight.isnan().all()


def test_fp16_overflows_are_expected_but_not_without_end():
    run = guarded(precision="fp16").fit(batches(), steps=15, callbacks=[Spoil(range(99), lambda loss: loss * 100)])
    assert run.status == "finished" and {event["kind"] for event in run.events} == {"overflow"}
    trainer = guarded(precision="fp16")
    with pytest.raises(NonFiniteError, match="gradient was not finite"):
        trainer.fit(batches(), steps=50, callbacks=[Spoil(range(99), nan_gradient)])
    assert same_weights(trainer.model, toy_model())


def test_expected_overflows_do_not_lengthen_a_streak_of_skips():
    callbacks = [Spoil(range(12), lambda loss: loss * 1e5), Spoil([10], nan_loss)]
    run = guarded(precision="fp16", on_nonfinite="skip").fit(batches(), steps=14, callbacks=callbacks)
    assert [event["kind"] for event in run.events].count("skip") == 1


@pytest.mark.parametrize("mode", ["raise", "skip"])
@pytest.mark.parametrize("when", [None, Every(steps=1)], ids=["at a validation", "at a save"])
def test_an_update_that_overflows_is_never_saved(mode, when, tmp_path):
    trainer = guarded(dir=tmp_path, on_nonfinite=mode)
    with pytest.raises(NonFiniteError, match="update overflowed the optimizer state") as caught:
        trainer.fit(batches(), batches(seed=1), epochs=3, callbacks=[Spoil([7], huge_gradient), Checkpoints(when)])
    steps = [load_checkpoint(file)["step"] for file in tmp_path.rglob("*.ckpt")]
    assert max(steps) == (5 if when is None else 7)
    trainer.restore(caught.value.run.best or caught.value.run.last)  # as the message says
    assert trainer.fit(epochs=1).status == "finished"


def test_weights_that_overflow_are_reported_as_such():
    trainer = guarded(None, F.cross_entropy, torch.optim.SGD, lr=1e20, on_nonfinite="skip")
    with pytest.raises(NonFiniteError, match="update overflowed the weights") as caught:
        trainer.fit(batches(), epochs=1, callbacks=[Spoil([1], huge_gradient), Spoil([0], lambda loss: loss * 0)])
    assert caught.value.step == 2 and caught.value.run.last is None


def test_a_buffer_that_a_finite_step_overflows_is_reported():
    x, y = toy_data(16)
    x[3] = 1e25
    with pytest.raises(NonFiniteError, match="forward pass overflowed") as caught:
        guarded(toy_model(), F.cross_entropy, torch.optim.SGD).fit(Batches(x, y, batch_size=8), epochs=1)
    assert caught.value.where == "1.running_var"


def test_infinities_that_were_there_from_the_start_are_exempt():
    model = toy_model()
    model.register_buffer("limits", torch.tensor([-INF, INF]))
    model[4].bias.data[2] = -INF
    x, y = toy_data(16)
    data = Batches(x, y % 2, batch_size=8)
    assert guarded(model).fit(data, data, epochs=2).status == "finished"


def test_a_validation_that_is_not_finite_is_reported_and_never_best():
    class Valid(Callback):
        def after_losses(self, state, losses):
            return None if state.training or state.epoch == 2 else {"loss": [NAN, -INF][state.epoch // 3]}

    with pytest.warns(UserWarning, match="cannot count as the best"):
        run = guarded().fit(batches(), batches(seed=1), epochs=3, callbacks=[Valid()])
    assert run.best["epoch"] == 2 and [event["kind"] for event in run.events] == ["nonfinite"] * 2


@pytest.mark.parametrize("bad", ["first", "second"])
def test_a_phase_that_fails_leaves_its_own_weights(bad):
    model = nn.ModuleDict({"first": toy_model(), "second": toy_model()})

    def phase(name):
        def step(model, batch):
            return F.cross_entropy(model[name](batch[0].log() if name == bad else batch[0]), batch[1])

        return Phase(step, torch.optim.Adam(model[name].parameters()))

    with pytest.raises(NonFiniteError, match="log gave NaN"):
        guarded(model, None, phases={name: phase(name) for name in model}).fit(batches(), epochs=1)
    assert same_weights(model[bad], toy_model())


def test_the_guard_without_torchs_private_kernel(monkeypatch):
    monkeypatch.setattr("nbtrain.engine.finite.check_all", None)
    with pytest.raises(NonFiniteError, match="gradient"):
        guarded().fit(batches(), steps=2, callbacks=[Spoil([1], nan_gradient)])


def test_a_lazy_model_that_fails_at_its_first_step():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))
    run = guarded(model, on_nonfinite="skip").fit(spoiled(0), epochs=1)
    assert len(run.events) == 1 and model[1].running_mean.isfinite().all()


def test_bad_data_does_not_wear_down_the_loss_scale():
    run = guarded(precision="fp16", on_nonfinite="skip").fit(spoiled(20), epochs=20)
    assert run.last["scaler"]["main"]["scale"] >= 2**12


def test_a_gradient_that_no_loss_scale_cures_is_blamed_in_the_end():
    with pytest.raises(NonFiniteError, match="gradient was not finite"):
        guarded(precision="fp16").fit(batches(), steps=80, callbacks=[Spoil(range(0, 80, 2), nan_gradient)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cpu_only
def test_a_scripted_model():
    model = torch.jit.script(toy_model())
    with pytest.raises(NonFiniteError, match="for sample 3"):
        guarded(model).fit(spoiled(3), epochs=1)
    assert same_weights(model, toy_model())
    assert guarded(model, on_nonfinite="skip").fit(spoiled(3), spoiled(), epochs=2).status == "finished"
