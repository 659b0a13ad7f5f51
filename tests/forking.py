"""Real processes that start in milliseconds: forks of a server that has imported torch and has computed nothing."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "nbtrain", "nbdev.test", "matplotlib.figure", "pandas", "sklearn.datasets", "pytest"]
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


def run_notebook(path, skipped_flags):
    from nbdev.test import test_nb

    passed, _ = test_nb(path, skip_flags=skipped_flags)
    sys.exit(not passed)
