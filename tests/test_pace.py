"""Saving when epochs are short. The clock plays no part: the tests say when a write is affordable."""

import pytest
from crowd import both, rows, sgd_trainer
from forking import on_ranks
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers

from nbtrain import Best, Checkpoints, DebugCallback, EventError, Every, Last, load_run
from nbtrain.checkpoint import disk, saving
from nbtrain.checkpoint.pace import WritePace

EPOCHS, FIRST = 30, list(range(1, WritePace.FREE + 1))


@pytest.fixture
def written(monkeypatch):
    steps, write = [], disk.write
    monkeypatch.setattr(disk, "write", lambda path, state: steps.append(state["step"]) or write(path, state))
    monkeypatch.setattr(WritePace, "is_ready", lambda _: False)
    return steps


def score(state):
    state.log("valid/cer", abs(state.epoch - 12))


SCORED = {"monitor": Best("valid/cer", mode="min"), "preflight": False}


def script(folder, *callbacks):
    trainer = make_trainer(dir=folder, resume=bool(folder), callbacks=[DebugCallback("on_valid_end", score)], **SCORED)
    return trainer.fit(batches(8), batches(8, seed=1), epochs=EPOCHS, callbacks=callbacks), learned(trainer)


def test_superseded_writes_are_skipped_and_the_best_and_last_are_on_disk(tmp_path, written):
    (expected, _), (run, _), stored = script(None), script(tmp_path), load_run(tmp_path)
    assert written == [*FIRST, 12, EPOCHS, EPOCHS] and run.last["scores"] and stored.history == run.history
    for name in ("best", "last"):
        assert_same(getattr(stored, name)["model"], getattr(expected, name)["model"])


def test_a_held_best_is_written_as_soon_as_that_is_affordable(tmp_path, written, monkeypatch):
    now = []
    monkeypatch.setattr(disk.DiskCheckpoints, "is_affordable", lambda _: now.pop() in (10, 15, 20) if now else False)
    script(tmp_path, DebugCallback("on_valid_end", lambda state: now.__setitem__(slice(None), [state.step])))
    assert written == [10, 12, 20, EPOCHS, EPOCHS]


def test_a_failure_keeps_the_held_best_and_resumes_exactly(tmp_path, written):
    expected, weights = script(None)
    with pytest.raises(EventError):
        script(tmp_path, PauseAt(20, "after_step", OSError))
    assert load_run(tmp_path).best["step"] == 12
    run, resumed = script(tmp_path)
    assert_same(resumed, weights)
    assert (numbers(run), run.best["step"]) == (numbers(expected), 12)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"when": Every(steps=2)}, sorted([*range(1, 12, 2), *range(2, EPOCHS + 1, 2)])),  # and each new best
        ({"keep": [Last(3), Best("valid/cer", mode="min")]}, range(1, EPOCHS + 1)),
    ],
)
def test_what_is_asked_for_is_written(tmp_path, written, options, steps):
    script(tmp_path, Checkpoints(**options))
    assert sorted(set(written)) == [*steps]


def test_long_epochs_are_all_saved(tmp_path, written, monkeypatch):
    monkeypatch.setattr(saving, "_LONG_EPOCH", 0)
    script(tmp_path)
    assert written == [*range(1, EPOCHS + 1), EPOCHS]


def on_each_rank(folder, parallel):
    WritePace.is_ready = lambda _: False
    trainer = sgd_trainer(parallel, dir=folder, callbacks=[DebugCallback("on_valid_end", score)], **SCORED)
    run = trainer.fit(rows(12), rows(12, seed=1), epochs=14)
    return run.best["step"], run.last["step"]


@both
def test_several_ranks_skip_alike(tmp_path, parallel):
    assert on_ranks(on_each_rank, tmp_path, parallel) == [(12, 14)] * 2
    assert [path.stem[-2:] for path in sorted(tmp_path.rglob("*.ckpt"))] == ["12", "14"]
