"""Programs that both a released nbtrain and this one run. They use only the public face.

python tests/released_programs.py FOLDER   runs each to its end, and again with an interrupt, in FOLDER
"""

import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import (
    Batches,
    Best,
    Callback,
    CheckpointError,
    Checkpoints,
    EarlyStopping,
    Every,
    Hook,
    Last,
    Lowest,
    Phase,
    Trainer,
    accuracy,
    cosine,
    load_checkpoint,
    one_cycle,
)
from nbtrain import callbacks as library
from nbtrain.metrics import WholeSet
from nbtrain.testing import toy_data, toy_model

OPTIONS = {"seed": 0, "device": "cpu", "resume": True, "progress": False}


class Pause(Callback):
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, state):
        if state.settled and state.step == self.step:
            raise KeyboardInterrupt


class Decay(Callback):
    """A user's own callback, with state, settings and code that is hashed."""

    seen = 0

    def after_losses(self, state, losses):
        self.seen += state.training
        return {"loss": losses["loss"] * (1 + 1 / (2 + self.seen))}

    def settings(self):
        return {"offset": 2}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def data():
    return Batches(*toy_data(48), batch_size=8, shuffle=True), Batches(*toy_data(24, seed=1), batch_size=12)


def spread(outputs, targets):
    return outputs.std()


def several_fits(folder, pause):
    always = [Pause(pause), Decay(), library.EMA(0.9), library.LinearWarmup(4), library.WeightPenalty(l2=1e-3)]
    metrics = {"acc": accuracy, "spread": WholeSet(spread)}
    trainer = Trainer(toy_model(), F.cross_entropy, metrics=metrics, callbacks=always, dir=folder, **OPTIONS)
    first = trainer.fit(*data(), epochs=1, lr=0.05, callbacks=[library.Freeze("0")], name="head")
    stopping = EarlyStopping(patience=5, restore_best=True)
    trainer.fit(epochs=2, lr={"0": 1e-3, "*": 1e-2}, schedule=one_cycle(), callbacks=[stopping, library.Mixup()])
    trainer.fit(steps=9, schedule=cosine(warmup=2), start=first.best, valid_every=Every(steps=4))
    return trainer


def the_library(folder, pause):
    keep = Checkpoints(Every(steps=5), [Last(2), Best("valid/loss", 2)])
    scheduler = library.EpochSchedule(partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.7))
    watching = [library.LayerStats(every=3), Hook(Lowest("valid/loss"), lambda: None), library.Rewind(every=4)]
    acting = [library.SWA(0.3), library.Unfreeze("4", "0"), library.ClipValue(0.5), library.ReduceOnPlateau(patience=0)]
    penalty = library.ActivationPenalty("2", l1=1e-3)
    callbacks = [Pause(pause), keep, scheduler, penalty, *watching, *acting]
    options = {"accumulate": 2, "clip": 1.0, "precision": "bf16", "extra_state": {"notes": {"fold": 3}}}
    trainer = Trainer(toy_model(), torch.nn.CrossEntropyLoss(), callbacks=callbacks, dir=folder, **options, **OPTIONS)
    trainer.fit(DataLoader(TensorDataset(*toy_data(80)), batch_size=8, shuffle=True), data()[1], epochs=4)
    return trainer


def two_phases(folder, pause):
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    model = toy_model()
    body, head = torch.optim.SGD(model[:4].parameters(), 0.1, 0.9), torch.optim.Adam(model[4].parameters())
    phases = {"body": Phase(step, body, every=2, schedule=cosine()), "head": Phase(step, head)}
    trainer = Trainer(model, phases=phases, callbacks=[Pause(pause)], dir=folder, **OPTIONS)
    trainer.fit(data()[0], epochs=3)
    return trainer


PROGRAMS = {program.__name__: program for program in (several_fits, the_library, two_phases)}
PAUSES = (3, 13)


def outcome(program, folder, pause=None):
    """What `program` learns and records, and the warnings that it gives."""
    with warnings.catch_warnings(record=True, action="always") as said:
        trainer = program(folder, pause)
    return {
        "model": dict(trainer.model.state_dict()),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "history": [{k: list(v) for k, v in run.history.items() if "loss" in k or "lr" in k} for run in trainer.runs],
        "settings": [run.settings for run in trainer.runs],
        "warnings": sorted({str(each.message) for each in said}),
    }


if __name__ == "__main__":
    for name, program in PROGRAMS.items():
        root = Path(sys.argv[1], name)
        torch.save(outcome(program, root / "None"), root / "outcome.pt")
        for pause in PAUSES:
            with suppress(KeyboardInterrupt):
                outcome(program, root / str(pause), pause)
    try:
        Path(sys.argv[1], "lean.txt").write_text(repr(load_checkpoint(sys.argv[2])))
    except CheckpointError as error:
        Path(sys.argv[1], "lean.txt").write_text(error.message)
