"""`launch` and `torchrun`. From a kernel and under torchrun, the processes start from nothing."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from crowd import net, rank, rows, sgd_trainer, shards
from forking import forked_launches, free_port
from support import assert_same, numbers

from nbtrain import ConfigError, DebugCallback, EventError, WorkerError, launch, load_checkpoint, load_run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def are_gone(ids):
    def is_gone(id):
        try:
            return psutil.Process(id).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, ids))


def asleep_on_the_job():
    time.sleep(600)


def meets(fate, folder):
    def strike(state):
        if state.rank == 1 and state.step == 2:
            print("about to go")
            {"raises": lambda: 1 / 0, "killed": lambda: os.kill(os.getpid(), 9), "hangs": asleep_on_the_job}[fate]()

    (folder / str(os.getpid())).touch()
    trainer = sgd_trainer("ddp", callbacks=[DebugCallback("on_batch_end", strike)], preflight=False, progress="text")
    trainer._learner.world.timeout = 3
    trainer.fit(rows(), epochs=1)


@pytest.mark.parametrize(
    ("fate", "words", "place"),
    [
        ("raises", "ZeroDivisionError", "1 / 0"),
        ("killed", "killed by SIGKILL", ""),
        ("hangs", "It hung", "asleep_on_the_job"),
    ],
)
def test_a_rank_that_fails_becomes_a_worker_error(fate, words, place, tmp_path, capsys):
    # Only fresh ranks show that `launch` passes on sys.path, where they find this module.
    with nullcontext() if fate == "raises" else forked_launches(), pytest.raises(WorkerError) as caught:
        launch(meets, fate, tmp_path, nprocs=2)
    error, shown = caught.value, capsys.readouterr().out
    assert [failure.rank for failure in error.failures] == [1] and [each.rank for each in error.bystanders] == [0]
    assert words in error.failures[0].message and place in error.failures[0].traceback and not error.is_device_poisoned
    assert (error.step, error.run.status, error.run.last.step) == (2, "failed", 2)
    assert fate != "raises" or isinstance(error.__cause__, EventError)
    assert "[rank 1] about to go" in shown and "failed" in shown
    assert are_gone(int(file.name) for file in tmp_path.iterdir())


def test_a_rank_that_outstays_the_others_is_named():
    with forked_launches(), pytest.raises(WorkerError, match="still running") as caught:
        launch(lambda: rank() and asleep_on_the_job(), nprocs=2, timeout=5)
    assert "asleep_on_the_job" in caught.value.failures[0].traceback


def test_bad_arguments_start_nothing():
    stream = (row for row in range(3))
    for arguments, options, words in [
        ((net, stream), {}, "cannot be sent"),
        ((3,), {}, "function"),
        ((net,), {"nprocs": 0}, "nprocs"),
    ]:
        with pytest.raises(ConfigError, match=words):
            launch(*arguments, **options)


CELL = """
import os, time, torch, torch.nn.functional as F
from nbtrain import Batches, Callback, Trainer, launch
from nbtrain.testing import toy_data

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 3))

class Dawdles(Callback):
    def __init__(self, seconds):
        self.seconds = seconds
    def on_batch_end(self, state):
        open(f"{folder}/{os.getpid()}.id", "w").close()
        time.sleep(self.seconds)
    def panel(self, state):
        return "a panel from rank 0"

def train(name, seconds):
    where = f"{folder}/{name}"
    torch.manual_seed(0)
    trainer = Trainer(Net(), F.cross_entropy, seed=0, device="cpu", dir=where, resume=True, progress="html")
    batches = Batches(*toy_data(), batch_size=4, shuffle=True)
    return trainer.fit(batches, batches, epochs=5, callbacks=[Dawdles(seconds)])
"""


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env={**os.environ, "IPYTHONDIR": str(tmp_path / "ipython")})
    client.execute_interactive(f"folder = {str(tmp_path)!r}\n{CELL}", timeout=120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_from_a_real_kernel(kernel, tmp_path):
    (manager, client), outputs = kernel, []

    def watch(message):
        outputs.append(json.dumps(message["content"]))
        if "a panel from rank 0" in outputs[-1] and "interrupted" not in outputs:
            outputs.append("interrupted")
            manager.interrupt_kernel()

    reply = client.execute_interactive("launch(train, 'bumpy', 0.5)", output_hook=watch, timeout=200)["content"]
    assert reply["ename"] == "KeyboardInterrupt" and "launch it again" in reply["evalue"]
    assert any("a panel from rank 0" in output for output in outputs)
    paused = load_run(tmp_path / "bumpy")
    assert paused.status == "interrupted" and 0 < paused.last.step < 60 and len(paused.last["ranks"]) == 2

    reply = client.execute_interactive("launch(lambda: len(Net()) / 0)", output_hook=bool, timeout=200)["content"]
    assert reply["ename"] == "WorkerError" and "len(Net()) / 0" in reply["evalue"]  # the cell's own line

    cell = "run = launch(lambda: [train(name, 0) for name in ('smooth', 'bumpy')][1]); assert run.last.step == 60"
    assert client.execute_interactive(cell, output_hook=bool, timeout=200)["content"]["status"] == "ok"
    runs = [load_run(tmp_path / name) for name in ("smooth", "bumpy")]
    assert_same(*((dict(run.last["model"]), numbers(run)) for run in runs))
    assert are_gone(int(file.stem) for file in tmp_path.glob("*.id"))


def test_the_ranks_do_not_outlive_the_kernel(kernel, tmp_path):
    manager, client = kernel
    client.execute("launch(train, 'stuck', 600)")
    wait_until(lambda: len([*tmp_path.glob("*.id")]) == 2)
    family = psutil.Process(manager.provisioner.pid).children(recursive=True)
    scratch = Path(family[0].cmdline()[-1])
    assert len(family) == 3 and scratch.is_dir()
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    wait_until(lambda: are_gone(process.pid for process in family), 60)
    assert not scratch.exists()


SCRIPT = """
import os, sys, pathlib
from crowd import noisy_net, rows, sgd_trainer
from nbtrain import Checkpoints, DebugCallback, Every

folder, parallel = pathlib.Path(sys.argv[1]), sys.argv[2]

def die_once(state):
    if (state.rank, state.step) == (1, 7) and not (folder / "died").exists():
        (folder / "died").touch()
        os.kill(os.getpid(), 9)

for name, extra in (("bumpy", [DebugCallback("after_step", die_once)]), ("smooth", [])):
    callbacks = [Checkpoints(Every(steps=2)), *extra]
    trainer = sgd_trainer(parallel, noisy_net(), dir=folder / name, resume=True, callbacks=callbacks, progress="text")
    trainer.fit(rows(52), rows(37, 1), epochs=2)
"""


@pytest.mark.parametrize(("nodes", "parallel"), [pytest.param(1, "fsdp", marks=shards), (2, "auto")])
def test_torchrun_survives_a_killed_worker(nodes, parallel, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    command += [
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--local-addr=127.0.0.1",
    ]
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with (log := tmp_path / "log").open("a") as file:
        options = {"env": {**os.environ, **variables}, "stdout": file, "stderr": file}
        agents = [subprocess.Popen([*command, script, tmp_path, parallel], **options) for _ in range(nodes)]
    try:
        codes = [agent.wait(240) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert codes == [0] * nodes and "resuming from epoch" in log.read_text(), log.read_text()
    bumpy, smooth = (load_checkpoint(tmp_path / name) for name in ("bumpy", "smooth"))
    assert bumpy.step == 10 and torch.equal(
        bumpy["history"]["step/loss"]["values"], smooth["history"]["step/loss"]["values"]
    )
    assert_same(dict(bumpy["model"]), dict(smooth["model"]))
