"""What the tests of several processes share."""

import os

import pytest
import torch
from forking import SHARDS_ON_CPU, on_ranks
from support import assert_same, make_trainer
from torch import nn

from nbtrain import Batches
from nbtrain.base.shards import made_whole
from nbtrain.testing import toy_data

shards = pytest.mark.skipif(not SHARDS_ON_CPU, reason="this torch cannot shard on the CPU")
both = pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=shards)])


def rank():
    return int(os.environ.get("RANK", 0))


def size():
    return int(os.environ.get("WORLD_SIZE", 1))


def net(*middle, seed=0):
    """Three outputs, so that two ranks hold uneven shards."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), *middle, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def noisy_net():
    return net(nn.BatchNorm1d(16), nn.Dropout(0.3))


def sgd_trainer(parallel, model=None, *arguments, **options):
    """Unlike Adam, SGD shows a gradient that is off by a factor."""
    options = {"optimizer": torch.optim.SGD, "lr": 0.1, "optimizer_args": {"momentum": 0.9}, **options}
    options.setdefault("preflight", size() > 1)  # one process is only what the ranks are compared with
    return make_trainer(net() if model is None else model, *arguments, parallel=parallel, **options)


def rows(count=53, seed=0, total=12, shuffle=True):
    """Batches that add up to `total` rows over the ranks."""
    return Batches(*toy_data(count, seed), batch_size=total // size(), shuffle=shuffle)


class Shuffling:
    """A loader of the user's own: it has a length, and draws its order from the global stream."""

    def __len__(self):
        return 9

    def __iter__(self):
        return iter(Batches(*toy_data(52), batch_size=6, shuffle=True))


def weights(trainer):
    return made_whole({name: tensor.clone() for name, tensor in trainer.model.state_dict().items()})


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=1e-6)


def assert_as_one(program, *arguments, size=2):
    everyone = on_ranks(program, *arguments, size=size)
    assert_close(everyone[0], program(*arguments))
    for other in everyone[1:]:
        assert_same(other, everyone[0])


class Counted:
    def reset(self):
        self.count = 0

    def update(self, outputs, targets):
        self.count += len(targets)

    def compute(self):
        return self.count
