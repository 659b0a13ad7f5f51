"""Where and how the benchmark measures."""

import os
import platform
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

from nbtrain.base.accelerator import ask

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    threads: int = 1
    cpu_time: bool = False
    quick: bool = False
    rounds: int | None = None

    def apply(self) -> None:
        torch.set_num_threads(self.threads)

    def now(self) -> float:
        """Seconds, once the device has done all that it was given."""
        if self.device != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.process_time() if self.cpu_time else time.perf_counter()

    def repeats(self, usual: int) -> int:
        return self.rounds or (min(usual, 3) if self.quick else usual)

    def describe(self) -> str:
        """The hardware and the versions."""
        memory = psutil.virtual_memory().total / 2**30
        parts = [f"{platform.system()}, {os.cpu_count()} cores of {_processor()}, {memory:.0f} GiB"]
        parts += filter(None, [ask(torch.device(self.device), "get_device_name")])
        versions = [f"Python {platform.python_version()}"]
        for name in ("torch", "lightning", "pytorch-ignite", "accelerate"):
            with suppress(metadata.PackageNotFoundError):
                versions.append(f"{name} {metadata.version(name)}")
        how = f"device {self.device}, threads {self.threads}, {'CPU time' if self.cpu_time else 'wall clock'}"
        return "; ".join([*parts, ", ".join(versions), how + ", quick mode" * self.quick]) + "."


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
