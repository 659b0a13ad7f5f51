"""Resuming at the end of a long epoch, against at its start."""

import multiprocessing
import tempfile
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.figures import Section, Target, table
from benchmarks.setting import Setting
from nbtrain import DebugCallback, State, Trainer

BATCH_SIZE = 32


class Counting(Dataset[tuple[torch.Tensor, int]]):
    """Counts the loads of each sample, in memory that loader workers share."""

    def __init__(self, samples: int) -> None:
        self.sample, self.loads = torch.ones(4), multiprocessing.RawArray("i", samples)

    def __len__(self) -> int:
        return len(self.loads)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.loads[index] += 1
        return self.sample, index % 2


def resumed(setting: Setting, batches: int, done: int, workers: int) -> tuple[float, int]:
    """Pause after `done` steps, and take one more in a new trainer: its seconds, and the used samples it loaded."""
    data, used, times = Counting(batches * BATCH_SIZE), [], []

    def pause(state: State) -> None:
        if state.step <= done:
            used.extend(state.samples)
        if state.step >= done:
            times.append(setting.now())
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            data.loads[:] = [0] * len(data)
            options: dict[str, Any] = {"device": setting.device, "dir": folder, "resume": True, "progress": False}
            loader, start = DataLoader(data, BATCH_SIZE, shuffle=True, num_workers=workers), setting.now()
            callbacks = [DebugCallback("on_batch_end", pause)]
            with suppress(KeyboardInterrupt):
                Trainer(nn.Linear(4, 2), F.cross_entropy, callbacks=callbacks, preflight=False, **options).fit(
                    loader, epochs=1
                )
    if len(used) != done * BATCH_SIZE or not any(data.loads):
        raise RuntimeError("The fit did not pause and resume where it was meant to.")
    return times[-1] - start, sum(data.loads[index] for index in used)


def resuming(setting: Setting) -> Section:
    """Resuming at the end of a long epoch, against at its start"""
    batches, rows, loaded = 300 if setting.quick else 3000, [], 0
    for workers in (0, 2):
        for done in (1, batches - 2):
            seconds, again = resumed(setting, batches, done, workers)
            rows.append([str(workers), f"{done * BATCH_SIZE:,}", str(again), f"{1e3 * seconds:,.0f}"])
            loaded += again
    header = ("Loader workers", "Samples skipped", "Of those, loaded", "To the end of the first step, ms")
    target = Target.of(
        "Resuming at the end of a long epoch", "no skipped sample loaded", f"{loaded} loaded", not loaded
    )
    return Section("Resuming", table(header, rows), [target])
