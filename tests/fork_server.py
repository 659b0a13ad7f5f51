"""The server that `forking` gets its processes from.

Unlike multiprocessing's, one serves all of pytest's workers, and its own forks too: a notebook's ranks come from it.
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

ADDRESS = "NBTRAIN_TEST_FORK_SERVER"  # the variable that leads to it
PRELOADED = [
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "torchmetrics.classification"),
    *("nbdev.test", "IPython.core.magics.execution", "matplotlib.backends.backend_agg", "matplotlib.figure"),
    *("pandas", "sklearn.datasets", "crowd", "nbtrain.parallel.joining", "nbtrain.parallel.ddp"),
]


def start():
    """Start it, unless this process or one above it has. It ends with this process."""
    if ADDRESS in os.environ:
        return
    address = os.path.join(tempfile.mkdtemp(prefix="forks-"), "socket")
    with socket.socket(socket.AF_UNIX) as listener:  # listening already, so that requests queue while it imports
        listener.bind(address)
        listener.listen(64)
        os.environ[ADDRESS] = address
        command = [sys.executable, "-c", f"import fork_server; fork_server.serve({listener.fileno()})"]
        options = {"pass_fds": [listener.fileno()], "stdin": subprocess.PIPE, "start_new_session": True}
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, **options)
    atexit.register(server.communicate, b"\n")


def serve(descriptor):
    """Fork for each request, until the standard input has a line or ends."""
    with suppress(AttributeError, OSError):  # or gloo's thread preempts the holder of a lock, and then spins on it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()
    if os.environ.get("NBTRAIN_TEST_DEVICE") == "sim":
        importlib.import_module("simdevice")
    for name in PRELOADED:
        with suppress(ImportError):  # the test that needs it will say so
            importlib.import_module(name)
    gc.freeze()  # or a fork's first full collection would copy every page
    gc.enable()
    listener, running = socket.socket(fileno=descriptor), {}
    # Polled, because a killed fork's loader workers hold its sentinel open.
    while sys.stdin not in (ready := wait([listener, sys.stdin], 0.01 if running else None)):
        if ready:
            client = Connection(listener.accept()[0].detach())
            with suppress(EOFError, OSError):  # it has not waited for an answer
                arguments = (client.recv_bytes(), [listener, client, *running.values()])
                (process := multiprocessing.get_context("fork").Process(target=_become, args=arguments)).start()
                running[process] = client
                client.send(process.pid)
        for process in [process for process in running if process.exitcode is not None]:
            with running.pop(process) as client, suppress(OSError):
                client.send(process.exitcode)
    for process in running:  # pytest was interrupted or killed
        process.kill()
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)


def _become(request, inherited):
    for each in inherited:
        each.close()
    os.setsid()  # like a job in a shell, so that a signal can go to it and its workers
    logs, environment, folder, sys.path[:], job = pickle.loads(request)
    for stream, file in enumerate((os.devnull, *logs)):
        os.dup2(os.open(file, os.O_RDWR | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would for a user
    function, arguments = pickle.loads(job)
    function(*arguments)


class Fork:
    """`function(*arguments)` in a fork of the server, which is watched and ended as a `subprocess.Popen` is."""

    returncode = None

    def __init__(self, function, arguments, environment, stdout, stderr):
        start()
        environment = {**environment, ADDRESS: os.environ[ADDRESS]}
        self.server = Client(os.environ[ADDRESS])
        self.server.send(((stdout, stderr), environment, os.getcwd(), sys.path, pickle.dumps((function, arguments))))
        self.pid = self.server.recv()

    def poll(self, seconds=0):
        if self.returncode is None and self.server.poll(seconds):
            with self.server:
                self.returncode = self.server.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
