"""What the tests share."""

import gc
import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

from nbtrain import Batches, Callback, Trainer
from nbtrain.base.copies import clone
from nbtrain.checkpoint.disk import DiskCheckpoints
from nbtrain.testing import toy_data, toy_model

DEVICE = os.environ.get("NBTRAIN_TEST_DEVICE", "cpu")  # see `pytest --device`


class Augmented(Dataset):
    """`toy_data` with noise from all three global streams."""

    def __init__(self, rows=40, seed=0):
        self.inputs, self.labels = toy_data(rows, seed)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.randn()
        return self.inputs[index] + 0.1 * noise, self.labels[index]


class PauseAt(Callback):
    """Interrupts once, in `hook`, when `step` steps are done; never on top of another interrupt."""

    def __init__(self, step, hook="on_batch_end", error=KeyboardInterrupt):
        self.step, self.error = step, error
        setattr(self, hook, self._strike)

    def _strike(self, state, *_):
        if self.step is not None and state.step >= self.step and not state.interrupted:
            self.step = None
            raise self.error


def batches(rows=40, seed=0, shuffle=True):
    return Batches(*toy_data(rows, seed), batch_size=8, shuffle=shuffle)


def loader(rows=40, seed=0, **options):
    return DataLoader(Augmented(rows, seed), **{"batch_size": 8, "shuffle": True, **options})


def make_trainer(model=None, loss=F.cross_entropy, *arguments, **options):
    options = {"seed": 0, "device": DEVICE, "progress": False, **options}
    return Trainer(toy_model() if model is None else model, loss, *arguments, **options)


def wait_for_saves():
    """Return when no checkpoint is being written in the background."""
    for each in gc.get_objects():
        if type(each) is DiskCheckpoints:
            each.wait()


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def streams():
    on_device = None if DEVICE == "cpu" else torch.get_device_module(DEVICE).get_rng_state()
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), on_device


def learned(trainer):
    return clone({"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()["state"]})


def numbers(run):
    """The history without its timings."""
    keys = [key for key in run.history if not key.startswith(("time/", "memory/", "system/"))]
    return {key: list(zip(run.history[key].steps, map(repr, run.history[key]))) for key in keys}


def assert_same(one, other, path=""):
    """Equal bit for bit, at any depth."""
    if isinstance(one, dict):
        assert one.keys() == other.keys(), path
        for key in one:
            assert_same(one[key], other[key], f"{path}/{key}")
    elif isinstance(one, list | tuple):
        assert len(one) == len(other), path
        for index, (ours, theirs) in enumerate(zip(one, other)):
            assert_same(ours, theirs, f"{path}/{index}")
    elif isinstance(one, torch.Tensor | np.ndarray):
        assert torch.equal(torch.as_tensor(one).cpu(), torch.as_tensor(other).cpu()), path
    else:
        assert one == other, path
