"""Files, folders, retention and damage."""

import errno
import json
import math
import os
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers, wait_for_saves
from torch import nn

from nbtrain import (
    Best,
    Callback,
    CheckpointError,
    Checkpoints,
    ConfigError,
    DebugCallback,
    EarlyStopping,
    Every,
    Last,
    load_checkpoint,
    load_run,
)
from nbtrain.checkpoint import CheckpointLoader, CheckpointSaver, ModelCheckpointSaver, RollingSaver, export_safetensors
from nbtrain.checkpoint.format import FORMAT_VERSION
from nbtrain.testing import same_weights, toy_model


def steps_in(folder):
    return sorted(load_checkpoint(path)["step"] for path in Path(folder).rglob("*.ckpt"))


class Scripted(Callback):
    """Logs the given scores, one for each validation."""

    def __init__(self, **scores):
        self.scores = scores

    def on_valid_end(self, state):
        for name, values in self.scores.items():
            state.log(f"valid/{name}", values[state.epoch - 1])


def test_the_default_keeps_each_fits_last_two_and_best(tmp_path):
    scores = Scripted(cer=[3, 1, math.nan, 1, 2, 4, 9, 8, 9])
    trainer = make_trainer(dir=tmp_path, monitor=Best("valid/cer", mode="min"), callbacks=[scores])
    first, second = trainer.fit(batches(), batches(seed=1), epochs=6), trainer.fit(epochs=3)
    assert steps_in(first.dir) == [10, 25, 30] and steps_in(second.dir) == [40, 45]
    assert (first.best["step"], first.last["step"], load_run(tmp_path, fit=0).best["step"]) == (10, 30, 10)
    assert load_checkpoint(tmp_path).path == second.last.path


def test_policies_compose(tmp_path):
    scores = Scripted(cer=[2, 1, 5, 3, 4], acc=[0.1, 0.2, 0.9, 0.9, 0.3])
    keep = [Last(2), Best("valid/cer", n=2, mode="min"), Best("valid/acc", mode="max")]
    trainer = make_trainer(dir=tmp_path, callbacks=[scores, Checkpoints(Every(steps=4), keep)])
    trainer.fit(batches(), batches(seed=1), epochs=5)
    assert steps_in(tmp_path) == [5, 10, 15, 24, 25]


def test_a_best_that_the_disk_does_not_keep_is_in_memory_or_an_error(tmp_path):
    callbacks = [Scripted(cer=[1, 2, 3]), Checkpoints(keep=Last(1))]
    trainer = make_trainer(dir=tmp_path, monitor=Best("valid/cer", mode="min"), callbacks=callbacks)
    assert trainer.fit(batches(), batches(seed=1), epochs=3).best["step"] == 5 and steps_in(tmp_path) == [15]
    with pytest.raises(CheckpointError, match="not kept"):
        load_run(tmp_path).best["model"]


def test_it_saves_every_ten_minutes(tmp_path):
    def three_minutes_pass(state):
        state.lifecycle.started -= 180

    callbacks = [DebugCallback("after_step", three_minutes_pass), Checkpoints(keep=Last(9))]
    make_trainer(dir=tmp_path, callbacks=callbacks).fit(batches(80), epochs=1)
    assert steps_in(tmp_path) == [4, 8, 10]


def test_restoring_the_best_does_not_overwrite_what_was_scored(tmp_path):
    keep = [Best("valid/a", mode="min"), Best("valid/b", mode="min")]
    stopping = EarlyStopping("valid/a", patience=2, mode="min", restore_best=True)
    trainer = make_trainer(
        dir=tmp_path, callbacks=[Scripted(a=[1, 2, 3], b=[3, 2, 1]), stopping, Checkpoints(keep=keep)]
    )
    run = trainer.fit(batches(), batches(seed=1), epochs=9)
    by_a, by_b, final = (load_checkpoint(run.dir / f"step-000000{name}.ckpt") for name in ("05", "15", "15-2"))
    assert_same(final["model"], by_a["model"])
    assert not torch.equal(by_b["model"]["0.weight"], by_a["model"]["0.weight"]) and run.last == final


def test_early_stopping_counts_a_plateau_and_waits_out_the_warmup():
    def epochs(losses, **options):
        callbacks = [Scripted(x=losses), EarlyStopping("valid/x", mode="min", **options)]
        return len(
            make_trainer(callbacks=callbacks).fit(batches(8), batches(8, seed=1), epochs=len(losses)).history["epoch"]
        )

    assert epochs([1, 1, 1, 1, 1], patience=2) == 3
    assert epochs([1, 0.99, 0.98, 0.5], patience=2, min_delta=0.1) == 3
    assert epochs([1, 2, 2, 2, 2, 2, 2], patience=2, warmup=3) == 5
    assert epochs([math.nan, 2, 1, math.nan, 3, 0], patience=2) == 5


@pytest.mark.parametrize(
    "options",
    [{"monitor": "valid/losss_loss"}, {"callbacks": [Checkpoints(keep=Best("valid/cer", mode="min"))]}],
)
def test_a_key_that_never_comes_lists_those_that_do(tmp_path, options):
    with pytest.raises(ConfigError, match="train/loss, valid/loss") as caught:
        make_trainer(dir=tmp_path, **options).fit(batches(), batches(seed=1), epochs=100)
    assert caught.value.step == 5


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, 4), nn.Linear(4, 3, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, inputs):
        return self.head(inputs)


def test_plain_torch_reads_it_into_the_users_module(tmp_path):
    from safetensors.torch import load_file

    model = Tied()
    run = make_trainer(torch.compile(model, backend="eager"), dir=tmp_path, preflight=False).fit(batches(), epochs=1)
    weights, twin = torch.load(run.last.path, weights_only=True)["model"], Tied()
    assert weights["head.weight"].data_ptr() == weights["embedding.weight"].data_ptr()
    for each in (weights, load_file(export_safetensors(tmp_path, tmp_path / "model.safetensors"))):
        twin.load_state_dict(each)
        assert same_weights(twin, model) and twin.head.weight is twin.embedding.weight


def test_loading_runs_no_pickled_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"format_version": 1, "model": Touch()}, tmp_path / "odd.ckpt")
    with pytest.raises(CheckpointError, match="never runs pickled code"):
        load_checkpoint(tmp_path / "odd.ckpt")
    assert not (tmp_path / "touched").exists()


def test_any_flipped_byte_or_cut_is_caught(tmp_path):
    path = CheckpointSaver(tmp_path / "small.ckpt").save({"model": toy_model().state_dict()})
    whole, choices = path.read_bytes(), random.Random(0)
    for place in [*range(len(whole) - 60, len(whole)), *choices.sample(range(len(whole)), 200)]:
        flipped = whole[:place] + bytes([whole[place] ^ 1 << choices.randrange(8)]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError, match="damaged"):
                load_checkpoint(path)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 0x10
    path.write_bytes(contents)


@pytest.mark.parametrize("damage", [truncate, flip])
def test_a_damaged_newest_falls_back_and_none_sound_is_an_error(tmp_path, damage):
    def script():
        trainer = make_trainer(dir=tmp_path, resume=True)
        return trainer.fit(batches(), batches(seed=1), epochs=4), learned(trainer)

    first, expected = script()
    damage(first.last.path)
    with pytest.warns(UserWarning, match="damaged.*Using the earlier step-00000015"):
        run, weights = script()
    assert_same(weights, expected)
    assert numbers(run) == numbers(first) == numbers(load_run(tmp_path)) and steps_in(tmp_path) == [15, 20]

    for path in tmp_path.rglob("*.ckpt"):
        damage(path)
    with pytest.raises(CheckpointError, match="no sound checkpoint"):
        script()
    for path in tmp_path.rglob("*.ckpt"):
        path.unlink()
    with pytest.raises(CheckpointError, match="are gone"):
        script()


def test_a_newer_format_is_refused_and_not_passed_over(tmp_path):
    run = make_trainer(dir=tmp_path).fit(batches(), batches(seed=1), epochs=2)
    torch.save({**torch.load(run.last.path), "format_version": FORMAT_VERSION + 1}, run.last.path)
    with pytest.raises(CheckpointError, match=f"version {FORMAT_VERSION + 1}, newer"):
        make_trainer(dir=tmp_path, resume=True).fit(batches(), batches(seed=1), epochs=2)


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_failed_save_loses_nothing(tmp_path, monkeypatch, function):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillsTheDisk(Callback):
        def on_epoch_begin(self, state):
            if state.epoch == 3 and not trainer.runs:
                wait_for_saves()
                monkeypatch.setattr(os, function, disk_full)

    expected, trainer = make_trainer(), make_trainer(dir=tmp_path, callbacks=[FillsTheDisk()])
    expected.fit(batches(), batches(seed=1), epochs=4)
    with pytest.raises(CheckpointError, match="No space left") as caught:
        trainer.fit(batches(), batches(seed=1), epochs=4)
    assert caught.value.path.suffix == ".ckpt" and steps_in(tmp_path) == [5, 10]
    assert not list(tmp_path.rglob("*.partial"))
    monkeypatch.undo()
    trainer.resume()
    assert_same(learned(trainer), learned(expected))
    assert load_run(tmp_path).status == "finished"


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "a file").touch()
    for words, options in [
        ("extra_state'..'odd'..'file'. is a module", {"dir": tmp_path, "extra_state": {"odd": {"file": os}}}),
        ("Could not write", {"dir": tmp_path / "a file" / "runs"}),
    ]:
        trainer = make_trainer(**options)
        with pytest.raises(CheckpointError, match=words):
            trainer.fit(batches(), epochs=1)
        assert same_weights(trainer.model, toy_model())
    assert make_trainer(dir=tmp_path).fit(batches(), epochs=1).status == "finished"


def test_a_used_folder_is_refused_and_overwrite_spares_other_files(tmp_path):
    trainer = make_trainer(dir=tmp_path)
    old = trainer.fit(batches(), epochs=1), trainer.fit(epochs=1)
    theirs = [tmp_path / "notes.txt", tmp_path / "mine.ckpt", old[1].dir / "plot.png"]
    for path in theirs:
        path.touch()
    with pytest.raises(ConfigError, match="already holds a run"):
        make_trainer(dir=tmp_path).fit(batches(), epochs=1)
    with pytest.raises(ConfigError, match="exactly one budget"):
        make_trainer(dir=tmp_path, overwrite=True).fit(batches())
    assert load_run(tmp_path).name == "fit-2"

    make_trainer(dir=tmp_path, overwrite=True, seed=1).fit(batches(), epochs=1, name="new")
    assert all(path.exists() for path in theirs) and load_run(tmp_path).name == "new"
    with pytest.raises(CheckpointError, match="deleted or replaced"):
        old[0].last["model"]


def test_a_live_fit_can_be_read_but_not_joined(tmp_path):
    seen = []

    def visit(state):
        seen.append(load_run(tmp_path))
        with pytest.raises(ConfigError, match="in use"):
            make_trainer(dir=tmp_path, overwrite=True).fit(batches(), epochs=1)

    run = make_trainer(dir=tmp_path).fit(
        batches(), batches(seed=1), epochs=1, callbacks=[DebugCallback("on_epoch_end", visit)]
    )
    assert seen[0].status == "running" and seen[0].history == run.history


def test_pandas_reads_the_record_and_names_stay_text(tmp_path):
    odd = '=1+1, "really"\nyes'

    def log(state):
        state.note("remark", odd)
        if state.epoch > 1:
            state.log(odd, state.epoch)

    run = make_trainer(dir=tmp_path).fit(
        batches(), batches(seed=1), epochs=3, name="../up", callbacks=[DebugCallback("on_valid_end", log)]
    )
    metrics, history = (pd.read_csv(run.dir / name) for name in ("metrics.csv", "history.csv"))
    assert list(metrics["valid/loss"]) == pytest.approx(run.history["valid/loss"][:]) and list(
        metrics[f"'{odd}"][1:]
    ) == [2, 3]
    assert list(history.query("key == 'step/loss'")["value"]) == pytest.approx(run.history["step/loss"][:])
    assert list(pd.read_json(run.dir / "events.jsonl", lines=True)["message"]) == [odd] * 3
    assert json.loads((run.dir / "run.json").read_text())["settings"]["epochs"] == 3
    loaded = load_run(shutil.move(tmp_path, tmp_path.with_name("moved")))
    assert (loaded.name, loaded.history, loaded.events, loaded.settings) == (
        "../up",
        run.history,
        run.events,
        run.settings,
    )
    assert loaded.best["step"] == 15


def test_a_rolling_saver_deletes_only_its_own(tmp_path):
    def rolling():
        return RollingSaver(ModelCheckpointSaver(CheckpointSaver(tmp_path / "m.ckpt"), toy_model()), keep=1)

    assert rolling().save("same") == rolling().save("same") and (tmp_path / "m-same.ckpt").exists()
    CheckpointSaver(tmp_path / "m-same.ckpt").save("someone else's now")
    assert [rolling().save().name for _ in range(2)] == ["m-1.ckpt", "m-2.ckpt"]
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["m-2.ckpt", "m-same.ckpt"]
    assert CheckpointLoader().load(tmp_path / "m-same.ckpt") == "someone else's now"
    assert rolling().save("../x").parent == tmp_path


def test_a_failure_in_on_train_end_is_in_the_record(tmp_path):
    with pytest.raises(Exception, match="on_train_end"):
        make_trainer(dir=tmp_path, callbacks=[PauseAt(0, "on_train_end", OSError)]).fit(batches(), epochs=1)
    assert load_run(tmp_path).status == "failed"
    assert make_trainer(dir=tmp_path, resume=True).fit(batches(), epochs=1).history["step"] == [5]


def test_a_history_that_went_through_an_editor(tmp_path):
    logger = DebugCallback("on_valid_end", lambda state: state.log("a, b", 1))
    run = make_trainer(dir=tmp_path).fit(batches(), batches(seed=1), epochs=1, callbacks=[logger])
    path = run.dir / "history.csv"
    text = path.read_bytes().decode()
    spaced = text.replace(",", ", ").replace(",  ", ", ")
    for edited in (spaced, text.replace("\r\n", "\r"), text.rstrip(), f"\ufeff{text}", f"\n{text}\n,,\n"):
        path.write_bytes(edited.encode())
        assert load_run(tmp_path).history == run.history
    for edited in (text.partition("\n")[2], text.replace("step,key,value", "value,key,step")):
        path.write_bytes(edited.encode())
        with pytest.raises(CheckpointError, match=r"Line 1 .* not step,key,value"):
            load_run(tmp_path)
