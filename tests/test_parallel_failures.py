"""One rank meets trouble, and all of them deal with it."""

import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from crowd import assert_close, both, net, noisy_net, rank, rows, sgd_trainer, size, weights
from forking import on_ranks
from support import PauseAt, assert_same, numbers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Batches, ConfigError, DebugCallback, NonFiniteError, StepError, WorkerError, load_run
from nbtrain.callbacks import Rewind
from nbtrain.testing import toy_data

pytestmark = pytest.mark.filterwarnings("ignore:Preflight")


def spoiled():
    """Sample 19 is in rank 1's second batch."""
    inputs, labels = toy_data(48)
    inputs[19, 2] = torch.nan
    return Batches(inputs, labels, batch_size=12 // size())


@both
def test_a_nan_on_one_rank_is_skipped_by_all(parallel):
    def program():
        found = []
        for options in ({"on_nonfinite": "skip"}, {"on_nonfinite": "skip", "accumulate": 2}, {"callbacks": [Rewind()]}):
            trainer = sgd_trainer(parallel, preflight=False, **options)
            run = trainer.fit(spoiled(), epochs=2)
            found.append((weights(trainer), [event["step"] for event in run.events]))
        return found

    first, second = on_ranks(program)
    assert_same(first, second)
    assert_close(first, program())
    assert first[0][1] == [1, 5]


@both
def test_a_nan_on_one_rank_is_raised_on_all_with_its_sample(parallel):
    def program():
        trainer, twin = (sgd_trainer(parallel, noisy_net(), preflight=False) for _ in range(2))
        twin.fit(spoiled(), steps=1)
        with pytest.raises(NonFiniteError) as caught:
            trainer.fit(spoiled(), epochs=1)
        assert_same(weights(trainer), weights(twin))
        return caught.value

    for error in on_ranks(lambda: [program()]):
        assert (error[0].rank, error[0].samples, error[0].where, error[0].step) == (1, [19], "input", 1)
        assert "on rank 1" in str(error[0])


class Root(nn.Module):
    def forward(self, hidden):
        return (hidden - 9 * (rank() == 1) + 2).sqrt()


@both
def test_the_layer_is_named_on_the_rank_that_has_the_nan(parallel):
    program = lambda: sgd_trainer(parallel, net(Root()), preflight=False).fit(rows(), epochs=1)  # noqa: E731
    for error in on_ranks(program, may_fail=True):
        assert isinstance(error, NonFiniteError) and (error.rank, error.where) == (1, "2")


class Flaky(TensorDataset):
    failures = 0

    def __getitem__(self, index):
        if index == 31 and self.failures:
            self.failures -= 1
            raise OSError("the disk hiccuped")
        return super().__getitem__(index)


@both
@pytest.mark.parametrize("place", ["data", "between batches", "after a step", "validation"])
def test_after_an_error_on_one_rank_all_can_resume(parallel, place, tmp_path):
    def program():
        ends = []
        for is_smooth in (True, False):
            train, valid = (Flaky(*toy_data(53, seed)) for seed in range(2))
            hook = {"between batches": "on_batch_end", "after a step": "after_step"}.get(place)
            strike = PauseAt(
                None if is_smooth or not (hook and rank()) else 1, hook or "after_step", OSError("the disk hiccuped")
            )
            if hook == "on_batch_end":
                strike.on_batch_end = lambda state, own=strike: None if state.settled else own._strike(state)
            elif not (is_smooth or hook):
                (train if place == "data" else valid).failures = 1
            trainer = sgd_trainer(parallel, noisy_net(), accumulate=2, preflight=False, dir=tmp_path / str(is_smooth))
            try:
                run, failure = (
                    trainer.fit(DataLoader(train, 6), DataLoader(valid, 6), epochs=2, callbacks=[strike]),
                    None,
                )
            except Exception as error:
                assert error.run.status == "failed" and error.run.last.step == error.step
                run, failure = trainer.resume(), error
            ends.append((weights(trainer), numbers(run)))
        assert_same(*ends)
        return [failure]

    (told,), (own,) = on_ranks(program)
    assert isinstance(told, WorkerError) and not isinstance(own, WorkerError) and own.rank == 1
    assert [failure.rank for failure in told.failures] == [1] and [each.rank for each in told.bystanders] == [0]
    assert "the disk hiccuped" in told.failures[0].message and "Traceback" in told.failures[0].traceback


class Breaks(torch.autograd.Function):
    @staticmethod
    def forward(context, outputs):
        return outputs.clone()

    @staticmethod
    def backward(context, gradient):
        if rank() == 1:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return gradient


@both
def test_an_error_in_the_middle_of_a_reduction_is_told_from_the_broken_connection(parallel):
    def program():
        loss = lambda outputs, targets: F.cross_entropy(Breaks.apply(outputs), targets)  # noqa: E731
        sgd_trainer(parallel, None, loss, preflight=False).fit(rows(), epochs=1)

    told, own = on_ranks(program, may_fail=True)
    assert isinstance(own, StepError) and isinstance(told, WorkerError) and told.is_device_poisoned
    assert [failure.rank for failure in told.failures] == [1] and "illegal memory" in told.failures[0].message
    assert [each.rank for each in told.bystanders] == [0]


def stuck_in_a_read(folder):
    """Until the other two ranks have given it up."""
    while len([*folder.iterdir()]) < 2:
        time.sleep(0.1)


@pytest.mark.parametrize("fate", ["killed", "hung"])
def test_a_rank_that_dies_or_hangs_is_named_by_the_others(fate, tmp_path):
    def program():
        def strike(state):
            if state.rank == 1 and state.step == 2:
                os.kill(os.getpid(), signal.SIGKILL) if fate == "killed" else stuck_in_a_read(tmp_path)

        trainer = sgd_trainer("ddp", callbacks=[DebugCallback("on_batch_end", strike)], preflight=False)
        with pytest.raises(WorkerError) as caught:
            trainer._learner.world.timeout = 3
            trainer.fit(rows(), epochs=1)
        (tmp_path / str(rank())).touch()
        with pytest.raises(WorkerError):
            trainer.evaluate(rows())
        return [caught.value, caught.value.run.last]

    error, last = on_ranks(program, size=3, may_fail=True)[0]
    assert [failure.rank for failure in error.failures] == [1] and {each.rank for each in error.bystanders} == {0, 2}
    assert "killed" in error.failures[0].message if fate == "killed" else "stuck_in_a_read" in str(error)
    assert last.step == 2  # even with no folder, what was learned is kept


@both
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_one_rank_pauses_all_at_one_step(parallel, number, tmp_path):
    def program():
        send = DebugCallback("after_step", lambda state: state.rank and state.step == 3 and signal.raise_signal(number))
        sgd_trainer(parallel, dir=tmp_path, callbacks=[send]).fit(rows(), epochs=2)

    for ending in on_ranks(program, may_fail=True):
        assert isinstance(ending, KeyboardInterrupt) if number == signal.SIGINT else ending.code == 143
    assert (load_run(tmp_path).status, load_run(tmp_path).last.step) == ("interrupted", 3)


def test_a_folder_in_use_or_out_of_sight_is_refused_on_all_ranks(tmp_path):
    def program():
        sgd_trainer("ddp", dir=tmp_path).fit(rows(), steps=1)
        with pytest.raises(ConfigError, match="already holds a run"):
            sgd_trainer("ddp", dir=tmp_path).fit(rows(), steps=1)
        from nbtrain.checkpoint.storage import is_visible

        is_visible.__defaults__ = (0.1,)
        sgd_trainer("ddp", dir=tmp_path / f"disk-{rank()}").fit(rows(), steps=1)

    assert all("must share it" in str(error) for error in on_ranks(program, may_fail=True))


@both
def test_a_failed_save_ends_the_fit_on_all_ranks(parallel, tmp_path):
    def program():
        from nbtrain.checkpoint import disk, storage

        def full(path, state):
            with storage.failing_as("write", path):
                raise OSError("No space left on device")

        disk.write = full
        sgd_trainer(parallel, dir=tmp_path).fit(rows(), epochs=3)

    assert all("No space left" in str(error) for error in on_ranks(program, may_fail=True))
