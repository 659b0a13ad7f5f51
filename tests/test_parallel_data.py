"""Each sample goes to one rank, and counts once."""

import random

import numpy as np
import pytest
import torch
from crowd import (
    Counted,
    Shuffling,
    assert_as_one,
    both,
    net,
    rank,
    rows,
    sgd_trainer,
    size,
    weights,
)
from forking import on_ranks
from support import assert_same, make_trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
)

from nbtrain import (
    Batches,
    DebugCallback,
    accuracy,
)
from nbtrain.metrics import WholeSet
from nbtrain.testing import toy_data

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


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
