"""Frozen weights, in files and in memory."""

import copy
import gc
import shutil
import threading
import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from crowd import both, net, rows, sgd_trainer, weights
from forking import on_ranks
from support import PauseAt, assert_same, batches, learned, make_trainer, numbers
from torch import nn

from nbtrain import Checkpoints, ConfigError, DebugCallback, EarlyStopping, load_checkpoint, load_run
from nbtrain.base.vault import checksum, origin_of
from nbtrain.callbacks import EMA, Freeze
from nbtrain.checkpoint import LIMITS, ModelCheckpointLoader, export_safetensors, storage
from nbtrain.checkpoint.files import forget_latest
from nbtrain.testing import same_weights

WIDE = 600


def tuned(seed=0, frozen=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, WIDE), nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDE, 3))
    model[:2].requires_grad_(not frozen)
    return model


def lean(model=None, callbacks=(), **options):
    callbacks = [Checkpoints(frozen=False), *callbacks]
    return make_trainer(tuned() if model is None else model, callbacks=callbacks, preflight=False, **options)


def fit(trainer, epochs=3, **options):
    return trainer.fit(batches(16), batches(8, seed=1), epochs=epochs, **options)


def test_the_checksum_never_changes():
    assert checksum(torch.arange(3 * 10**6, dtype=torch.int32)) == "int32[3000000] #9d88cae4"


@pytest.mark.parametrize("extra", [list, partial(EarlyStopping, patience=9, restore_best=True), partial(EMA, 0.9)])
def test_a_lean_run_is_small_and_resumes_exactly(tmp_path, extra):
    expected = make_trainer(tuned(), callbacks=[extra()], preflight=False)
    history = numbers(fit(expected))
    with pytest.raises(KeyboardInterrupt):
        fit(lean(callbacks=[extra(), PauseAt(3)], dir=tmp_path))
    for _ in ("resumed", "taken on"):
        trainer = lean(callbacks=[extra()], dir=tmp_path, resume=True)
        with warnings.catch_warnings(action="error"):
            assert numbers(fit(trainer)) == history
        assert_same(learned(trainer), learned(expected))
    assert max(path.stat().st_size for path in tmp_path.rglob("*.ckpt")) < 150_000 < 4 * WIDE * WIDE


def test_another_base_is_refused_and_nothing_changes(tmp_path):
    run, other = fit(trainer := lean(dir=tmp_path), 1), tuned()
    other[1].weight.data[5, 7] += 1e-6
    before = copy.deepcopy(other)
    for attempt in (
        lambda: fit(lean(other, dir=tmp_path, resume=True), 1),
        lambda: make_trainer(other).restore(run.best),
        lambda: ModelCheckpointLoader(other).load(run.best.path),
    ):
        with pytest.raises(ConfigError, match=r"another base model: 1 of the 4 weights .*\(1.weight\)"):
            attempt()
    assert same_weights(other, before) and load_run(tmp_path).id == run.id
    ModelCheckpointLoader(same := tuned()).load(run.last.path)
    assert same_weights(same, trainer.model)
    with pytest.warns(UserWarning, match="leaves out 4 frozen weights"):
        export_safetensors(tmp_path, tmp_path / "head.safetensors")


@pytest.mark.filterwarnings("ignore:Each checkpoint")
def test_what_was_ever_trained_or_moved_stays_in_the_file(tmp_path):
    def follow(state):
        state.model[1].bias.data += 0.01

    trainer = make_trainer(tuned(frozen=False), dir=tmp_path, preflight=False)
    fit(trainer, 1, callbacks=[Freeze("1")])
    run = fit(trainer, 1, callbacks=[Freeze("0", "1"), Checkpoints(frozen=False), DebugCallback("after_step", follow)])
    assert list(run.last["frozen"]) == ["1.weight"]
    (fresh := make_trainer(tuned(frozen=False))).restore(run.last)
    assert same_weights(fresh.model, trainer.model)


@pytest.mark.parametrize("where", ["memory", "whole", "lean"])
def test_a_checkpoint_outlasts_the_unfreezing_of_its_base(tmp_path, where):
    options = {} if where == "memory" else {"dir": tmp_path}
    trainer = lean(**options) if where == "lean" else make_trainer(tuned(), preflight=False, **options)
    with warnings.catch_warnings(action="ignore"):
        first = fit(trainer, 1)
    then = copy.deepcopy(trainer.model)
    trainer.model.requires_grad_(True)
    fit(trainer, 1)
    assert not torch.equal(then[1].weight, trainer.model[1].weight)
    trainer.restore(first.best)
    assert same_weights(trainer.model, then)


def test_a_script_that_goes_back_to_a_lean_checkpoint_can_be_run_again(tmp_path):
    def script():
        trainer = lean(tuned(frozen=False), dir=tmp_path, resume=True)
        head = fit(trainer, 1, callbacks=[Freeze("0", "1")])
        fit(trainer, 1), fit(trainer, 1, start=head.best)
        return learned(trainer)

    assert_same(script(), script())
    other = make_trainer(tuned())
    for number in (0, 1, 0):
        other.restore(load_run(tmp_path, number).last)
    assert torch.equal(other.model[1].weight, tuned()[1].weight)


def test_a_sweep_keeps_one_copy_of_its_backbone_open():
    def sweep():
        return fit(make_trainer(tuned(), preflight=False), 1)

    runs, before = [sweep()], psutil.Process().num_fds()
    runs += [sweep() for _ in range(4)]
    forget_latest()
    assert psutil.Process().num_fds() <= before and torch.equal(runs[0].best["model"]["1.weight"], tuned()[1].weight)


def test_the_default_file_is_whole_and_the_option_is_mentioned_once(tmp_path):
    trainer = make_trainer(tuned(), dir=tmp_path, preflight=False)
    with pytest.warns(UserWarning, match=r"Checkpoints\(frozen=False\)") as said:
        fit(trainer), fit(trainer)
    stored = torch.load(trainer.runs[-1].last.path, weights_only=True)
    (twin := tuned(1)).load_state_dict(stored["model"])
    assert len(said) == stored["format_version"] == 1 and same_weights(twin, trainer.model)
    with warnings.catch_warnings(action="error"):
        fit(make_trainer(tuned(frozen=False), dir=tmp_path / "all", preflight=False), 1)


@pytest.mark.parametrize("has_room", [True, False])
def test_snapshots_are_whole_and_apart_without_copies_of_what_is_frozen(monkeypatch, has_room):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40 * has_room))
    trainer = make_trainer(tuned(seed=7 + has_room), preflight=False)  # which no other test has in a vault
    first, second = fit(trainer, 1).last, fit(trainer, 1).last
    assert all(
        (each.size < 150_000) == bool(origin_of(each["model"]["1.weight"])) == has_room for each in (first, second)
    )
    first["model"]["1.weight"].zero_(), trainer.model[1].weight.data.zero_()
    assert torch.equal(second["model"]["1.weight"], tuned(seed=7 + has_room)[1].weight)


def test_a_frozen_weight_that_moves_is_in_each_snapshot_as_it_was():
    seen = {}

    def follow(state):
        state.model[1].weight.data[0, 0] += state.step == 3
        seen[state.step] = state.snapshot(), state.model[1].weight.clone()

    fit(make_trainer(tuned(), preflight=False), callbacks=[DebugCallback("after_step", follow)])
    assert len(seen) == 6 and all(torch.equal(saved["model"]["1.weight"], then) for saved, then in seen.values())


@pytest.mark.parametrize("has_dir", [False, True])
def test_a_fit_holds_one_copy_and_spills_in_another_thread(tmp_path, monkeypatch, has_dir):
    def count():
        found = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
        return len({each.data_ptr() for each in found if each.shape == (WIDE, WIDE)})

    def empty_like(tensor, **options):
        made = make(tensor, **options)
        if tensor.shape == (WIDE, WIDE):
            counts.append(count() - others)
        return made

    def spill(write):
        threads.add(threading.current_thread())
        return temporary(write)

    counts, threads, make, temporary = [], set(), torch.empty_like, storage.TemporaryFile
    gc.collect()
    others = count()
    monkeypatch.setattr(LIMITS, "earlier", 2**20)
    monkeypatch.setattr(storage, "TemporaryFile", spill)
    monkeypatch.setattr(torch, "empty_like", empty_like)
    scores = DebugCallback("on_valid_end", lambda state: state.log("valid/my_loss", abs(state.epoch - 2)))
    options = {"optimizer": torch.optim.SGD, "monitor": "valid/my_loss", "dir": tmp_path if has_dir else None}
    trainer = make_trainer(tuned(frozen=False), callbacks=[scores], preflight=False, **options)
    first, _ = fit(trainer), fit(trainer, 1)
    assert max(counts) == 2, "the weight and one copy"
    assert bool(threads) != has_dir and threading.current_thread() not in threads and first.best["epoch"] == 2


def on_each_rank(folder, parallel, pause=None):
    model = net()
    model[0].requires_grad_(False)
    callbacks = [Checkpoints(frozen=False), PauseAt(pause)]
    trainer = sgd_trainer(parallel, model, dir=folder, resume=True, callbacks=callbacks, preflight=False)
    with suppress(KeyboardInterrupt):
        trainer.fit(rows(), rows(seed=1), epochs=2)
    return weights(trainer)


@both
def test_several_ranks_leave_them_out_too(tmp_path, parallel):
    attempts = [(tmp_path / "left alone", None), (tmp_path / "run", 7), (tmp_path / "run", None)]
    expected, _, resumed = on_ranks(lambda: [on_each_rank(folder, parallel, pause) for folder, pause in attempts])[0]
    assert_same(resumed, expected)
    assert list(load_checkpoint(tmp_path / "run")["frozen"]) == ["0.weight", "0.bias"]
    ModelCheckpointLoader(alone := net()).load(load_run(tmp_path / "run").last.path)
    assert_same(dict(alone.state_dict()), expected)
