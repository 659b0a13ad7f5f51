"""A million steps, against 100,000: in a kernel, with the live view, validations and a folder."""

import gc
import os
import sys
import tempfile
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.figures import Section, Target, table
from benchmarks.kernel import kernel
from benchmarks.setting import Setting
from nbtrain import Callback, State, Trainer

EPOCHS = 100  # each ends with a validation and a save
SAME, LITTLE = 1.05, 0.01  # of the time per step; and objects a step, where a leak would leave at least one


def tiny(device: str) -> tuple[nn.Module, torch.optim.Optimizer, tuple[torch.Tensor, torch.Tensor]]:
    """A step so small that nothing hides behind it."""
    model = nn.Linear(4, 2, bias=False).to(device)
    batch = torch.randn(8, 4, device=device), torch.randint(2, (8,), device=device)
    return model, torch.optim.SGD(model.parameters(), 0.01), batch


class Gauge(Callback):
    """Reads the time and the memory after each tenth of the fit, and in between times a plain loop as a yardstick."""

    def __init__(self, setting: Setting, epoch: int) -> None:
        self.now, self.tiny, self.every = setting.now, tiny(setting.device), epoch // 10
        self.tenths: list[dict[str, float]] = []
        self.since = self.plain = 0.0

    def on_train_begin(self, state: State) -> None:
        self.since = self.now()

    def after_step(self, state: State) -> None:
        if state.step % self.every == 0:
            (model, optimizer, (inputs, labels)), start = self.tiny, self.now()
            for _ in range(self.every // 20):
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
            self.plain += self.now() - start

    def on_epoch_end(self, state: State) -> None:
        if state.epoch % (EPOCHS // 10):
            return
        seconds, steps = self.now() - self.since - self.plain, state.step // (len(self.tenths) + 1)
        gc.collect()
        process = psutil.Process()
        self.tenths.append(
            {
                "steps": state.step,
                "step": seconds / steps,
                "plain": self.plain / (steps / 20),
                "history": sum(sys.getsizeof(s.steps) + sys.getsizeof(s.values) for s in state.history.values()),
                "resident": process.memory_info().rss,
                "objects": sys.getallocatedblocks(),
                "files": process.num_fds() if os.name == "posix" else process.num_handles(),
                "threads": process.num_threads(),
            }
        )
        self.since, self.plain = self.now(), 0.0


def fit(setting: Setting, steps: int) -> list[dict[str, float]]:
    model, optimizer, batch = tiny(setting.device)
    options: dict[str, Any] = {"device": setting.device, "preflight": False}
    with tempfile.TemporaryDirectory() as folder:
        gauge = Gauge(setting, steps // EPOCHS)
        trainer = Trainer(model, F.cross_entropy, optimizer, callbacks=[gauge], dir=folder, **options)
        trainer.fit([batch] * (steps // EPOCHS), [batch], epochs=EPOCHS)
    return gauge.tenths


def warm_up(setting: Setting) -> None:
    """Pay for the imports, which would flatter the end of the fit against its start."""
    model, optimizer, batch = tiny(setting.device)
    Trainer(model, F.cross_entropy, optimizer, device=setting.device, preflight=False).fit([batch], [batch], epochs=2)


def long_run(setting: Setting) -> Section:
    """A million steps against 100,000, with the live view and a folder"""
    with kernel(setting) as call:
        call(warm_up)
        tenths = call(fit, 100_000 if setting.quick else 1_000_000)
    first, last = tenths[0], tenths[-1]
    shown = {
        "µs a step, in the last tenth": lambda each: f"{1e6 * each['step']:.0f}",
        "µs a step of the plain loop, meanwhile": lambda each: f"{1e6 * each['plain']:.0f}",
        "History, MB": lambda each: f"{each['history'] / 1e6:.1f}",
        "Resident memory, MB": lambda each: f"{each['resident'] / 1e6:.0f}",
        "Python objects": lambda each: f"{each['objects']:,}",
        "Open files; threads": lambda each: f"{each['files']}; {each['threads']}",
    }
    header = ("", *(f"At {each['steps']:,} steps" for each in (first, last)))
    text = table(header, [[name, show(first), show(last)] for name, show in shown.items()])
    slower = sum(each["step"] / each["plain"] for each in tenths) / len(tenths) / (first["step"] / first["plain"])
    grown = {key: (last[key] - first[key]) / (last["steps"] - first["steps"]) for key in first}
    is_still = grown["objects"] < LITTLE and grown["files"] <= 0 and grown["threads"] <= 0
    what, size = f"{last['steps']:,} steps against {first['steps']:,}", last["history"] / last["steps"]
    targets = [
        Target.of(f"{what}: time per step", f"the same ({SAME} or less)", f"{slower:.3f}", slower <= SAME),
        Target.of(f"{what}: history", "under 100 bytes a step", f"{size:.0f}", size < 100),
        Target.of(
            f"{what}: resident memory, with the history's copies",
            "under 100 bytes a step",
            f"{grown['resident']:.0f}",
            grown["resident"] < 100,
        ),
        Target.of(
            f"{what}: objects, files and threads", "no growth", f"{grown['objects']:.4f} objects a step", is_still
        ),
    ]
    return Section("A million steps", text, targets)
