"""What callbacks hear, and what a checkpoint holds. Programs and stored runs rely on both."""

import math
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from support import PauseAt, batches, make_trainer

from nbtrain import Callback, DebugCallback, Phase, accuracy
from nbtrain.core.callback import HOOKS
from nbtrain.testing import toy_model


def heard(*callbacks, fit=None, **options):
    """Each hook of a fit, as `hook@step`, with `~` if the state is not settled and `!` if it is validating."""
    said = []

    def note(hook, state):
        said.append(f"{hook}@{state.step}{'' if state.settled else '~'}{'' if state.training else '!'}")

    listeners = [DebugCallback(hook, lambda state, hook=hook: note(hook, state)) for hook in HOOKS]
    trainer = make_trainer(callbacks=[*listeners, *callbacks], preflight=False, **options)
    with suppress(KeyboardInterrupt, Exception):
        trainer.fit(batches(16), **(fit or {"steps": 1}))
    return said, trainer


def batch(step):
    return f"on_batch_begin@{step}~ after_outputs@{step}~ after_losses@{step}~ on_backward_begin@{step}~"


def update(step):
    return f"{batch(step)} after_backward@{step}~ after_step@{step + 1}~ on_batch_end@{step + 1}"


BEGIN = "on_train_begin@0~ on_epoch_begin@0"


class Spoil(Callback):
    def after_losses(self, state, losses):
        return {"loss": losses["loss"] * math.nan} if state.step == 0 else None


class Refuse(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda state: False)


def test_an_accumulated_step_and_a_validation():
    said, _ = heard(accumulate=2, fit={"valid": batches(8), "epochs": 1})
    validation = "on_valid_begin@1~! on_batch_begin@1~! after_outputs@1~! after_losses@1~! on_valid_end@1!"
    assert (
        " ".join(said) == f"{BEGIN} {batch(0)} on_batch_end@0~ {update(0)} {validation} on_epoch_end@1 on_train_end@1"
    )


@pytest.mark.parametrize(
    ("callback", "options", "expected"),
    [
        (Spoil(), {"on_nonfinite": "skip"}, f"{batch(0)} on_nonfinite@0~ on_batch_end@1 on_train_end@1"),
        (Spoil(), {}, f"{batch(0)} on_nonfinite@0~ on_train_end@0"),
        (Refuse("on_backward_begin"), {}, f"{batch(0)} on_batch_end@1 on_train_end@1"),
        (Refuse("after_backward"), {}, f"{batch(0)} after_backward@0~ on_batch_end@1 on_train_end@1"),
        (PauseAt(0, "after_backward", ValueError), {}, f"{batch(0)} after_backward@0~ on_train_end@0"),
        (PauseAt(0, "after_step", ValueError), {}, f"{batch(0)} after_backward@0~ after_step@1~ on_train_end@1"),
    ],
)
def test_a_step_that_is_dropped_or_fails(callback, options, expected):
    assert " ".join(heard(callback, **options)[0]) == f"{BEGIN} {expected}"


def test_a_pause_and_its_resumption():
    said, trainer = heard(PauseAt(0, "after_losses"), fit={"epochs": 1})
    trainer.resume()
    pause = "on_interrupt@1 on_train_end@1 on_train_begin@1~"
    assert " ".join(said) == f"{BEGIN} {update(0)} {pause} {update(1)} on_epoch_end@2 on_train_end@2"


def test_phases_make_one_step():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    model = toy_model()
    phases = {name: Phase(step, torch.optim.SGD(model[index].parameters())) for name, index in (("a", 0), ("b", 4))}
    phase = "on_batch_begin@0~ after_losses@0~ on_backward_begin@0~ after_backward@0~"
    expected = f"{phase} after_step@0~ on_batch_end@0~ {phase} after_step@1~ on_batch_end@1"
    assert " ".join(heard(model=model, loss=None, phases=phases)[0]) == f"{BEGIN} {expected} on_train_end@1"


KEYS = {
    "": "format_version model optimizers scaler loss_buffers extra_state scheduler step epoch rng data history metrics "
    "callbacks carried settings scores fit",
    "fit": "first_step total_steps samples_seen logs events lr_scale name status reason settled stop id elapsed origin "
    "recorded judged since valid_every base streaks has_learned modes trainable reshaped made_from",
    "data": "place kind fingerprint valid_fingerprint",
    "rng": "python numpy torch cuda owned",
    "metrics": "totals objects",
    "callbacks": "Checkpoints Snapshots",
}


def test_the_keys_of_a_checkpoint(tmp_path):
    run = make_trainer(dir=tmp_path, metrics={"acc": accuracy}).fit(batches(), batches(seed=1), epochs=1)
    stored = torch.load(run.last.path, weights_only=True)
    for key, expected in KEYS.items():
        assert set(stored[key] if key else stored) - {"mps"} == set(expected.split()), key
    assert set(stored["optimizers"]["main"]) == {"state", "param_groups", "kind", "outside"}
    assert make_trainer().fit(batches(), steps=1).last.keys() == stored.keys()  # one in memory is no different
