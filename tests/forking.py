"""Real processes that start in milliseconds: forks of a server that has imported torch and has computed nothing."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from nbtrain.parallel.wire import pack

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import, and torchmetrics imports transformers

SHARDS_ON_CPU = torch.__version__ >= "2.13"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "nbtrain.fit.trainer", "nbdev.test", "matplotlib.figure", "pandas", "sklearn.datasets", "pytest"]
    + ["torchmetrics.classification"]  # two seconds, which dozens of ranks would each spend
    + [f"torch.distributed.{part}" for part in ("fsdp", "checkpoint")]
)


def _enter(log, environment, function, arguments):
    os.setpgid(0, 0)  # like a job in a shell, so that a signal can go to it and its workers
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would for a user
    function(*arguments)


class Child:
    """`function(*arguments)` in a process of its own."""

    def __init__(self, function, *arguments, environment=()):
        descriptor, self.log = tempfile.mkstemp(".log")
        os.close(descriptor)
        self.process = CONTEXT.Process(target=_enter, args=(self.log, dict(environment), function, arguments))
        self.process.start()

    def wait(self, seconds=120):
        """The exit code. What it printed is then in `output`."""
        self.process.join(seconds)
        is_late = self.process.is_alive()
        if is_late:
            os.killpg(self.process.pid, 9)
            self.process.join()
        self.output = Path(self.log).read_text(errors="replace")
        os.unlink(self.log)
        assert not is_late, f"still running after {seconds} s:\n{self.output}"
        return self.process.exitcode


def _be_a_rank(folder, job):
    function, arguments = pickle.loads(job)
    try:
        result = function(*arguments)
    except BaseException as error:
        traceback.print_exc()
        result = error
    (folder / os.environ["RANK"]).write_bytes(pack(result))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(function, *arguments, size=2, may_fail=False, timeout=60):
    """What `function(*arguments)` gives on each rank of a job such as torchrun starts; if it `may_fail`, or raises."""
    job, shared = pack((function, arguments)), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shared |= {"NBTRAIN_TIMEOUT": str(timeout)}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        children = [Child(_be_a_rank, file.parent, job, environment={**shared, "RANK": file.name}) for file in files]
        for child in children:
            child.wait(150)
        results = [pickle.loads(file.read_bytes()) if file.exists() else ChildProcessError() for file in files]
    has_failed = any(isinstance(result, BaseException) for result in results)
    assert may_fail or not has_failed, "\n".join(child.output for child in children)
    return results


def run_notebook(path, skipped_flags):
    from nbdev.test import test_nb

    passed, _ = test_nb(path, skip_flags=skipped_flags)
    sys.exit(not passed)
