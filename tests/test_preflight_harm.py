"""The preflight runs loading code only where the fit would, loads little, and takes nothing from a stream."""

import math
import os
import queue
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from forking import on_ranks
from support import assert_same, batches, learned, make_trainer, streams
from torch import nn
from torch.utils import data as td

from nbtrain import Batches, Callback, DatasetError, PreflightError, accuracy, load_run
from nbtrain.preflight import fetching
from nbtrain.testing import same_weights, toy_data, toy_model


class Noting(td.Dataset):
    """Writes down which process loads, and fails at the row `bad`."""

    def __init__(self, file, bad=None):
        self.file, self.bad, self.rows = file, bad, toy_data(64)

    def __len__(self):
        return 64

    def note(self, *_):
        with open(self.file, "a") as file:
            print(os.getpid(), file=file)

    def __getitem__(self, index):
        self.note()
        assert index != self.bad and td.get_worker_info().dataset is self
        return self.rows[0][index] + torch.randn(4) / 10, self.rows[1][index]


@pytest.mark.filterwarnings("ignore:Preflight")
def test_with_workers_no_loading_code_runs_here_and_none_is_left_running(tmp_path):
    import psutil

    dataset, children = Noting(tmp_path / "pids"), set(psutil.Process().children())
    collate = lambda rows: dataset.note() or td.default_collate(rows)  # noqa: E731
    loader = td.DataLoader(dataset, 8, shuffle=True, num_workers=2, collate_fn=collate, worker_init_fn=dataset.note)
    report = make_trainer().check(loader, td.DataLoader(dataset, 8, num_workers=1))
    assert str(os.getpid()) not in dataset.file.read_text().split() and set(psutil.Process().children()) <= children
    assert report["training_step"].status == report["repeated_augmentation"].status == "passed"
    assert [each.name for each in report.problems] == ["split_overlap", "random_validation"]


def test_a_sample_that_fails_in_a_worker_is_named(tmp_path):
    with pytest.raises(DatasetError, match="Loading sample 3 ") as caught:
        make_trainer().fit(td.DataLoader(Noting(tmp_path / "pids", bad=3), 8, num_workers=2), epochs=1)
    assert isinstance(caught.value, PreflightError) and caught.value.samples == [3]


@pytest.mark.parametrize("size, most", [(32, 2.2), (2, 2)])
def test_slow_data_costs_about_two_batches(size, most, monkeypatch):
    class Slow(td.Dataset):
        def __len__(self):
            return 4992

        def __getitem__(self, index):
            os.write(counter, b".")  # which the preflight does not take back
            return torch.randn(4, generator=torch.Generator().manual_seed(index)), index % 3

    counter = os.memfd_create("rows")
    monkeypatch.setattr(fetching, "time", SimpleNamespace(perf_counter=lambda: 0.2 * os.fstat(counter).st_size))
    model = nn.Sequential(nn.Linear(4, 3))
    model.spare = model[0].idle = nn.Parameter(torch.ones(1))  # for which more batches would be tried
    report = make_trainer(model, metrics=[accuracy]).check(
        td.DataLoader(Slow(), size, True), td.DataLoader(Slow(), size)
    )
    assert os.fstat(counter).st_size <= most * size and report["validation_step"].status == "passed"
    os.close(counter)


def test_a_large_table_is_scanned_in_pieces():
    inputs, labels = torch.randn(6_000_000, 2), torch.randint(3, (6_000_000,))
    valid = Batches(inputs[-1000:].clone(), labels[-1000:], batch_size=500)
    tracemalloc.start()  # it sees NumPy's arrays, and one number for each row would be 48 MB
    report = make_trainer(nn.Linear(2, 3)).check(Batches(inputs, labels, batch_size=500, shuffle=True), valid)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report["split_overlap"].details["count"] == 1000 and peak < 2**25


class Noise(td.IterableDataset):
    def __iter__(self):
        return ((inputs + torch.randn(4) / 10, label) for inputs, label in zip(*toy_data(48)))


class Draws(Callback):
    def on_epoch_begin(self, state):
        torch.rand(3)


STREAMS = {
    "generator": lambda: ((inputs + torch.randn(4), labels) for inputs, labels in batches(48)),
    "loader": lambda: td.DataLoader(Noise(), 8),
    "loader with a worker": lambda: td.DataLoader(Noise(), 8, num_workers=1),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_is_checked_on_its_first_batches_and_trained_on_with_the_same_bits(kind, tmp_path):
    ends = []
    for preflight in (False, True):
        trainer = make_trainer(preflight=preflight, accumulate=2, metrics=[accuracy], callbacks=[Draws()])
        valid = td.DataLoader(queued(), 16)
        run = trainer.fit(STREAMS[kind](), valid, epochs=1)
        ends.append((learned(trainer), streams(), run.history["valid/loss"][:]))
    assert_same(*ends)
    assert not run.preflight.problems and "the first 16 rows" in run.preflight["no_nan_values"].message
    for name in ("training_step", "validation_step", "metrics", "learning_rate", "sample_leak"):
        assert run.preflight[name].status == "passed", name


def queued():
    rows = queue.SimpleQueue()
    for row in (*zip(*toy_data(32, seed=1)), None):
        rows.put(row)
    return type("Queued", (td.IterableDataset,), {"__iter__": lambda self: iter(rows.get, None)})()


class Valid(td.IterableDataset):
    def __iter__(self):
        return zip(*toy_data(32, seed=1))


@pytest.mark.filterwarnings("ignore:Resuming this fit may not be exact")
def test_a_streams_mistakes_are_found_before_any_training(tmp_path):
    inputs, labels = toy_data(16)
    model = nn.Sequential(toy_model(), nn.Softmax(1))
    with pytest.warns(UserWarning, match="double_activation"):
        make_trainer(model, dir=tmp_path / "warned").fit(iter([(inputs, labels)]), epochs=1)
    assert load_run(tmp_path / "warned").preflight["double_activation"].is_problem

    inputs[5, 1] = math.nan
    trainer = make_trainer(dir=tmp_path / "refused")
    with pytest.raises(PreflightError, match=r"\(5, 1\)"):
        trainer.fit(iter([(inputs, labels)]), epochs=1)
    assert same_weights(trainer.model, toy_model()) and not trainer.runs
    assert make_trainer(dir=tmp_path / "refused").fit(batches(), steps=1).status == "finished"


def test_ranks_check_a_stream_once_and_train_as_without():
    def program(preflight):
        trainer = make_trainer(preflight=preflight, loss=F.cross_entropy)
        run = trainer.fit(td.DataLoader(Valid(), 8), epochs=1)
        return learned(trainer), preflight and run.preflight["training_step"].status

    for (ours, status), (theirs, _) in on_ranks(lambda: (program(True), program(False))):
        assert_same(ours, theirs)
        assert status == "passed"
