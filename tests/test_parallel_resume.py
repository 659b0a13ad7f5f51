"""Checkpoints of several ranks: exact at the same world size, and usable at any other."""

import os
import pickle
import signal
import warnings
from contextlib import suppress

import pytest
import torch
from crowd import Shuffling, assert_close, both, net, noisy_net, rank, rows, sgd_trainer, shards, size, weights
from forking import on_ranks
from support import Augmented, PauseAt, assert_same, numbers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from nbtrain import (
    Callback,
    CheckpointError,
    Checkpoints,
    DebugCallback,
    Every,
    Last,
    accuracy,
    compare,
    load_checkpoint,
    load_run,
    one_cycle,
)
from nbtrain.callbacks import EMA
from nbtrain.checkpoint.files import write
from nbtrain.checkpoint.storage import checksum
from nbtrain.parallel.failures import FailureReports
from nbtrain.testing import toy_data

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


class Remembers(Callback):
    """Has a state that is each rank's own, and that the training depends on."""

    mean = 0.0

    def on_batch_begin(self, state, batch):
        if state.training:
            self.mean = 0.5 * self.mean + 0.5 * float(batch[0].mean())
        return batch[0] - self.mean, batch[1]

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.data = Augmented(rows, seed=rank())

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


DATA = {
    "Batches": lambda: rows(52),
    "workers": lambda: DataLoader(Augmented(52), 6, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Augmented(52), 6, shuffle=True, num_workers=1, persistent_workers=True),
    "DistributedSampler": lambda: DataLoader(
        data := Augmented(52), 6, sampler=DistributedSampler(data, size(), rank())
    ),
    "uneven streams": lambda: DataLoader(Stream(30 - 12 * rank()), 6),
    "a shuffling stream": Shuffling,
    "a common list": lambda: list(rows(52, shuffle=False)),
}


def fit(parallel, folder, data="Batches", strike=None, every=3):
    metrics = {"acc": accuracy, "macro": MulticlassAccuracy(3)}
    callbacks = [Checkpoints(Every(steps=every)), EMA(0.9), Remembers(), strike or PauseAt(None)]
    options = {"optimizer": None, "optimizer_args": None, "lr": 0.01, "clip": 1.0, "preflight": False}
    trainer = sgd_trainer(
        parallel, noisy_net(), metrics=metrics, callbacks=callbacks, dir=folder, resume=True, **options
    )
    run = trainer.fit(DATA[data](), rows(37, 1, shuffle=False), steps=12, schedule=one_cycle())
    return weights(trainer), numbers(run)


@pytest.mark.parametrize(
    ("parallel", "data"), [*(("ddp", data) for data in DATA), pytest.param("fsdp", "Batches", marks=shards)]
)
def test_a_new_trainer_resumes_exactly_from_any_place(parallel, data, tmp_path):
    def program():
        smooth = fit(parallel, tmp_path / "smooth", data)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(resum|bit-exact)")
            for step in (2, 4, 5, 7):
                with pytest.raises(KeyboardInterrupt):
                    fit(parallel, tmp_path / "bumpy", data, PauseAt(step if rank() else None))
            for _ in range(2):  # the second finds it ended
                assert_same(fit(parallel, tmp_path / "bumpy", data), smooth)

    on_ranks(program)


@pytest.mark.parametrize(
    ("parallel", "ranks", "victim"), [("ddp", 3, 1), ("ddp", 2, 0), pytest.param("fsdp", 2, 1, marks=shards)]
)
def test_a_killed_rank_then_an_exact_resume(parallel, ranks, victim, tmp_path):
    def die(state):
        if (state.rank, state.step) == (victim, 7):
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        FailureReports.SECONDS = 0.2  # the dead do not answer, and who is named is not the subject here
        fit(parallel, tmp_path / "bumpy", strike=DebugCallback("after_backward", die), every=1)

    assert all(isinstance(ending, Exception) for ending in on_ranks(doomed, size=ranks, may_fail=True))
    assert 5 <= load_checkpoint(tmp_path / "bumpy").step <= 7
    on_ranks(lambda: assert_same(fit(parallel, tmp_path / "bumpy"), fit(parallel, tmp_path / "smooth")), size=ranks)


@both
def test_without_a_folder_a_pause_resumes_exactly(parallel):
    def program():
        ends = []
        for step in (None, 3):
            trainer = sgd_trainer(parallel, noisy_net(), callbacks=[EMA(0.9), PauseAt(step)], preflight=False)
            try:
                run = trainer.fit(rows(52), rows(37, 1), epochs=2)
            except KeyboardInterrupt:
                run = trainer.resume()
            ends.append((weights(trainer), numbers(run), dict(run.best["model"])))
        assert_same(*ends)

    on_ranks(program)


def two_epochs(parallel, folder, pause=None, kind="Batches"):
    seen, data = [], TensorDataset(*toy_data(96))
    sampler = DistributedSampler(data, size(), rank()) if kind == "DistributedSampler" else None
    train = (
        rows(96, total=4 * size()) if kind == "Batches" else DataLoader(data, 4, shuffle=not sampler, sampler=sampler)
    )
    callbacks = [DebugCallback("on_backward_begin", lambda state: seen.extend(state.samples)), EMA(0.9), PauseAt(pause)]
    trainer = sgd_trainer(parallel, net(), dir=folder, resume=True, callbacks=callbacks)
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            run = trainer.fit(train, epochs=2, schedule=one_cycle())
        except KeyboardInterrupt as interrupt:
            run = interrupt.run
    return seen, [str(each.message) for each in said], run.status, list(run.history["step/lr"])


@shards
@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("Batches", ("ddp", 2), ("ddp", 3)),
        ("loader", ("fsdp", 3), ("fsdp", 2)),
        ("loader", ("fsdp", 2), ("ddp", 1)),
        ("Batches", ("ddp", 1), ("fsdp", 2)),
    ],
)
def test_another_world_size_goes_on_from_the_same_sample(kind, before, after, tmp_path):
    first = on_ranks(two_epochs, before[0], tmp_path, 3, kind, size=before[1])
    second = on_ranks(two_epochs, after[0], tmp_path, None, kind, size=after[1])
    assert sorted(sample for seen, *_ in (*first, *second) for sample in seen) == sorted([*range(96)] * 2)
    _, said, status, rates = second[0]
    assert status == "finished" and rates[-1] < 1e-5 < rates[-2]  # the cycle ends as the fit does
    assert any(f"is not bit-exact: world_size was {before[1]}, is now {after[1]}" in each for each in said)


def test_compare_shows_the_number_of_processes(tmp_path):
    on_ranks(lambda: sgd_trainer("ddp", dir=tmp_path).fit(rows(), steps=1).name)
    settings = compare(sgd_trainer("ddp").fit(rows(), steps=1), tmp_path).settings
    assert list(settings["environment.world_size"].values()) == [1, 2]


@pytest.mark.parametrize(("before", "pause"), [(2, 6), (1, 11), (2, 8)])
def test_a_loaders_own_generator_stays_common_at_another_size(before, pause, tmp_path):
    def program(pause):
        seen, generator = [], torch.Generator().manual_seed(rank())
        train = DataLoader(TensorDataset(*toy_data(41)), 4, shuffle=True, generator=generator)
        note = DebugCallback(
            "on_backward_begin", lambda state: seen.extend((state.epoch, row) for row in state.samples)
        )
        with suppress(KeyboardInterrupt):
            sgd_trainer("ddp", dir=tmp_path, resume=True, callbacks=[note, PauseAt(pause)]).fit(train, epochs=3)
        return seen

    seen = [*on_ranks(program, pause, size=before), *on_ranks(program, None, size=3)]
    assert sorted(pair for own in seen for pair in own) == [(epoch, row) for epoch in (1, 2, 3) for row in range(41)]


def test_data_that_its_owner_split_starts_its_epoch_again_at_another_size(tmp_path):
    on_ranks(two_epochs, "ddp", tmp_path, 3, "DistributedSampler")
    ended = on_ranks(two_epochs, "ddp", tmp_path, None, "DistributedSampler", size=3)
    assert sum(len(seen) for seen, *_ in ended) == 2 * 96 and ended[0][2] == "finished"


@both
def test_one_process_reads_the_checkpoint_and_trains_on(parallel, tmp_path):
    def program(folder):
        trainer = sgd_trainer(parallel, dir=folder)
        trainer.fit(rows(), rows(37, 1), epochs=1)
        return weights(trainer)

    learned = on_ranks(program, tmp_path / "two")[0]
    assert_same(dict(load_checkpoint(tmp_path / "two")["model"]), learned)
    if parallel == "ddp":
        assert_same(dict(torch.load(load_run(tmp_path / "two").last.path, weights_only=True)["model"]), learned)
    program(tmp_path / "one")
    ends = []
    for folder in ("one", "two"):  # the momentum has come along
        (trainer := sgd_trainer(parallel)).fit(rows(shuffle=False), epochs=1, start=load_checkpoint(tmp_path / folder))
        ends.append(weights(trainer))
    assert_close(*ends)


@pytest.fixture
def sharded(tmp_path):
    def program():
        sgd_trainer("fsdp", dir=tmp_path, resume=True, callbacks=[Checkpoints(Every(steps=1), Last(2))]).fit(
            rows(), steps=5
        )

    on_ranks(program)
    return tmp_path / "fit-001", program


@shards
def test_shards_are_kept_and_deleted_with_their_checkpoint(sharded):
    fit, _ = sharded
    names = [file.name.partition(".")[0] for file in sorted(fit.glob("step-*"))]
    assert names == ["step-00000004"] * 2 + ["step-00000005"] * 2
    sgd_trainer("auto", dir=fit.parent, overwrite=True).fit(rows(), steps=1)
    assert not [*fit.glob("*.shards")]


@pytest.mark.parametrize("harm", ["a flipped byte", "a lost shard", "no commit"])
@shards
def test_damaged_shards_fall_back_to_the_checkpoint_before(sharded, harm):
    fit, program = sharded
    good, shard = dict(load_checkpoint(fit)["model"]), next(fit.glob("step-00000005.*.shards/__1_*"))
    if harm == "a flipped byte":
        raw = bytearray(shard.read_bytes())
        raw[len(raw) // 2] ^= 1
        shard.write_bytes(raw)
    else:
        (shard if harm == "a lost shard" else fit / "step-00000005.ckpt").unlink()
    with warnings.catch_warnings(record=True, action="always") as said:
        assert load_checkpoint(fit).step == 4
    assert harm == "no commit" or "its shard" in str(said[0].message)
    on_ranks(program)
    assert_same(dict(load_checkpoint(fit)["model"]), good)
    assert len([*fit.glob("*.shards")]) == 2


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@shards
def test_the_index_of_the_shards_runs_no_code(sharded):
    fit, _ = sharded
    index, file = next(fit.glob("step-00000005.*.shards/.metadata")), fit / "step-00000005.ckpt"
    index.write_bytes(pickle.dumps(Touches(fit / "ran")))
    state = torch.load(file, weights_only=True)
    state["shards"]["files"][".metadata"] = checksum(index)
    write(file, state)
    with pytest.raises(CheckpointError, match="never runs pickled code"):
        load_checkpoint(file)
    assert not (fit / "ran").exists()
