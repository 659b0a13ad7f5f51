"""What Windows, macOS and odd file systems lack or do otherwise, simulated. None of this has run on the real thing."""

import errno
import importlib
import io
import multiprocessing
import os
import signal
import stat
import sys
import time
import types
from pathlib import Path

import psutil
import pytest
from forking import Child
from support import PauseAt, assert_same, batches, learned, loader, make_trainer

from nbtrain import CheckpointError, DebugCallback, cli, load_checkpoint, load_run, script
from nbtrain.callbacks import TensorBoard
from nbtrain.data.workers import start_worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulations are built from what Linux has")


def fit(*callbacks, data=None, name=None, **options):
    trainer = make_trainer(callbacks=callbacks, **options)
    trainer.fit(data or batches(), batches(seed=1), epochs=2, name=name)
    return trainer


def become_windows():
    """No fcntl, resource, sigwaitinfo or register_at_fork, and no opening of folders. nbtrain is imported anew."""
    import fcntl

    def locking(descriptor, mode, size):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "Permission denied") from None

    def open_file(path, *arguments, opener=os.open, **options):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return opener(path, *arguments, **options)

    sys.modules.update(fcntl=None, resource=None, msvcrt=types.SimpleNamespace(locking=locking, LK_NBLCK=2))
    psutil.Process.memory_info = lambda self: types.SimpleNamespace(peak_wset=5 * 2**20)
    sys.platform, os.open = "win32", open_file
    del os.register_at_fork, os.killpg, signal.sigwaitinfo, signal.pthread_sigmask, signal.SIGKILL, signal.SIGHUP
    for name in [name for name in sys.modules if name.partition(".")[0] in ("nbtrain", "support")]:
        del sys.modules[name]
    return importlib.import_module("nbtrain"), importlib.import_module("support")


def on_windows(folder):
    whole = fit(data=loader(num_workers=1))
    nbtrain, support = become_windows()

    def attempt(*callbacks):
        trainer = support.make_trainer(dir=folder, resume=True, callbacks=callbacks)
        return trainer, trainer.fit(support.loader(num_workers=1), support.batches(seed=1), epochs=2)

    def intrude(state):
        if state.step == 7:
            assert nbtrain.load_run(folder).status == "running"
            with pytest.raises(nbtrain.ConfigError, match="in use"):
                attempt()
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="at step 7"):
        attempt(nbtrain.DebugCallback("after_step", intrude))
    trainer, run = attempt()
    assert_same(learned(trainer), learned(whole))
    assert run.history["memory/peak_mb"] == [5, 5]


def test_windows_locks_pauses_and_resumes(tmp_path):
    child = Child(on_windows, tmp_path)
    assert child.wait() == 0, child.output


def test_macos_counts_memory_in_bytes(monkeypatch):
    monkeypatch.setattr("resource.getrusage", lambda who: types.SimpleNamespace(ru_maxrss=5 * 2**20))
    monkeypatch.setattr("nbtrain.base.devices.sys", types.SimpleNamespace(platform="darwin"))
    assert fit().runs[0].history["memory/peak_mb"] == [5, 5]


def test_spawned_workers_resume_exactly_and_as_forked_ones():
    data = loader(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    trainer = make_trainer(callbacks=[PauseAt(7)])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, batches(seed=1), epochs=2)
    trainer.resume()
    assert_same(learned(trainer), learned(fit(data=loader(num_workers=1, persistent_workers=True))))


def failing(number, times=float("inf"), otherwise=None):
    """A stand-in for a function of `os`, which fails the first so many times."""
    calls = []

    def function(*arguments, **options):
        calls.append(arguments)
        if len(calls) <= times:
            raise OSError(number, os.strerror(number))
        return otherwise(*arguments, **options)

    return function


def test_a_folder_that_cannot_be_synced_saves(tmp_path, monkeypatch):
    sync, refuse = os.fsync, failing(errno.EIO)
    monkeypatch.setattr(os, "fsync", lambda file: (refuse if stat.S_ISDIR(os.fstat(file).st_mode) else sync)(file))
    fit(dir=tmp_path)
    assert load_checkpoint(tmp_path).step == 10


def test_an_fsync_that_loses_data_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(CheckpointError, match="Input/output error"):
        fit(dir=tmp_path)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_file_system_without_locks_warns_and_trains(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    with pytest.warns(UserWarning, match="no locks") as said:
        fit(dir=tmp_path)
    assert load_run(tmp_path).status == "finished" and said[0].filename == __file__


NAME = 'aux/../<α>: "書"?*|\\'


def test_a_name_makes_no_file_name_that_windows_refuses(tmp_path):
    fit(TensorBoard(tmp_path / "logs"), dir=tmp_path / "run", name=NAME)
    assert load_run(tmp_path / "run").name == NAME and len(list((tmp_path / "logs").iterdir())) == 1
    assert not any(set('<>:"\\|?*') & set(path.name) or path.name[-1] in ". " for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.parametrize("progress", ["text", "bar"])
def test_a_console_that_lacks_a_character_shows_its_escape(tmp_path, monkeypatch, encoding, progress):
    def shown(function, *arguments, **options):
        monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding))
        function(*arguments, **options)
        console.flush()
        return console.buffer.getvalue()

    noting = DebugCallback("after_step", lambda state: state.note("odd", "a step"))
    assert rb"\u66f8" in shown(fit, noting, dir=tmp_path, name=NAME, progress=progress)
    assert rb"\u66f8" in shown(cli.main, ["show", str(tmp_path)])
    assert rb"\u66f8" in shown(cli.main, ["compare", str(tmp_path), str(tmp_path)])
    monkeypatch.setattr(script, "setup_logging", lambda *_: None)
    assert rb"\u66f8" in shown(script.args, ["--print-args"], title=NAME)


def test_a_windows_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(script, "setup_logging", lambda *_: None)
    monkeypatch.setattr(sys, "platform", "win32")
    options = script.args(r'--dir C:\runs\new --log-file "C:\my logs\#1.txt" --device cpu')
    assert (str(options.dir), str(options.log_file)) == (r"C:\runs\new", r"C:\my logs\#1.txt")


def idle_worker(ready):
    start_worker(None, 0)
    ready.set()
    time.sleep(60)


def test_a_worker_of_a_fork_server_can_be_ended():
    """Its parent, to the system, is the server. That is how workers start from Python 3.14 on."""
    context = multiprocessing.get_context("forkserver")
    worker = context.Process(target=idle_worker, args=(ready := context.Event(),))
    worker.start()
    assert ready.wait(60)
    worker.terminate()
    worker.join(20)
    worker.kill()
    assert worker.exitcode == 0


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_fsync_saves(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    assert_same(dict(fit(dir=tmp_path).model.state_dict()), dict(load_checkpoint(tmp_path)["model"]))


@pytest.mark.parametrize("action", ["replace", "unlink"])
def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path, monkeypatch, action):
    """Windows neither replaces nor deletes a file that is open, in `load_run` or in a virus scanner."""
    real, owner = (os.replace, os) if action == "replace" else (Path.unlink, Path)
    busy = failing(errno.EACCES, times=2, otherwise=real)

    def act(*paths, **options):
        return (busy if any(str(each).endswith(".ckpt") for each in paths) else real)(*paths, **options)

    monkeypatch.setattr(owner, action, act)
    make_trainer(dir=tmp_path).fit(batches(), epochs=4)
    assert sorted(path.name for path in tmp_path.rglob("*.ckpt")) == ["step-00000015.ckpt", "step-00000020.ckpt"]
