"""How far behind the live view's tabs are, and what they cost, at the default settings in a real kernel."""

import re
import time
from array import array
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F

from benchmarks.figures import Section, Target, table
from benchmarks.kernel import kernel
from benchmarks.long_run import tiny
from benchmarks.setting import Setting
from benchmarks.workloads import TRANSFORMER
from nbtrain import Callback, State, Trainer, accuracy
from nbtrain.conditions import Every
from nbtrain.display import DisplayCallback

METRICS = {"acc": accuracy, "spread": lambda outputs, targets: outputs.std()}
VALIDATIONS = 50


class Times(Callback):
    """When each step and each validation ended."""

    def __init__(self) -> None:
        self.steps, self.validations = array("d"), dict[int, float]()

    def after_step(self, state: State) -> None:
        self.steps.append(time.time())

    def on_valid_end(self, state: State) -> None:
        self.validations[state.step] = time.time()


def _clocked(method: Any, spent: list[float]) -> Any:
    def clocked(*arguments: Any) -> None:
        start = time.perf_counter()
        method(*arguments)
        spent.append(time.perf_counter() - start)

    return clocked


def fit(setting: Setting, steps: int) -> dict[str, Any]:
    """A fit of the transformer or, if it is long, of a linear layer. The kernel must be new."""
    if steps <= 1000:
        model, data = TRANSFORMER.model(), TRANSFORMER.ready_made("cpu")
    else:
        model, _, batch = tiny(setting.device)
        data = [batch] * 1000
    times, waits = Times(), list[float]()
    for hook in ("on_train_begin", "on_train_end"):  # the opening, with its imports, and the result
        setattr(DisplayCallback, hook, _clocked(getattr(DisplayCallback, hook), waits))
    trainer = Trainer(model, F.cross_entropy, metrics=METRICS, callbacks=[times], device=setting.device)
    start, others = time.perf_counter(), time.process_time() - time.thread_time()
    trainer.fit(data, data[:2], steps=steps, valid_every=Every(steps=steps // VALIDATIONS))
    others = time.process_time() - time.thread_time() - others
    every = max(1, steps // 20_000)
    return {
        "seconds": time.perf_counter() - start,
        "threads": others,
        "waits": sum(waits),
        "steps": [(step, times.steps[step - 1]) for step in range(1, steps + 1, every)],
        "validations": list(times.validations.items()),
    }


def lags(recorded: list[tuple[int, float]], shown: list[tuple[int, float]]) -> np.ndarray:
    """How long each recorded step waited to be shown. Both are (step, time); the last shown is the result."""
    (steps, times), (upto, arrivals) = (np.array(each).T for each in (recorded, shown))
    return arrivals[np.searchsorted(np.maximum.accumulate(upto), steps)] - times


def _listen(tabs: dict[str, list[tuple[int, float]]], message: dict[str, Any]) -> None:
    content, now = message["content"], time.time()
    if message["msg_type"] in ("comm_msg", "comm_open"):
        html = str(content["data"].get("state", {}).get("value", ""))
        if (title := re.search('aria-label="(.*?)"', html)) and (steps := re.findall(r"<b>step ([\d,]+)", html)):
            tabs[title[1]].append((int(steps[-1].replace(",", "")), now))
    elif "finished" in content.get("data", {}).get("text/plain", ""):
        for shown in tabs.values():
            shown.append((2**62, now))


def freshness(setting: Setting) -> Section:
    """How stale the live view is, and its share of a short and of a long fit"""
    rows, targets = [], []
    for steps in (200, 20_000) if setting.quick else (1000, 1_000_000):
        tabs = defaultdict[str, list[tuple[int, float]]](list)
        with kernel(setting, partial(_listen, tabs)) as call:
            found = call(fit, steps)
        if tabs.keys() != {"loss", "learning rate", *METRICS}:
            raise RuntimeError(f"Only these tabs were drawn: {list(tabs)}")
        waited = np.concatenate([lags(found["validations" if tab in METRICS else "steps"], tabs[tab]) for tab in tabs])
        share, what = (found["threads"] + found["waits"]) / found["seconds"], f"Live view, {steps:,} steps"
        figures = f"{found['seconds']:.0f}", f"{np.median(waited):.2f}", f"{waited.max():.2f}"
        rows.append([f"{steps:,}", *figures, f"{found['threads']:.2f}", f"{found['waits']:.2f}", f"{share:.1%}"])
        targets.append(Target.of(f"{what}: the longest lag", "1 s or less", f"{waited.max():.2f} s", waited.max() <= 1))
        targets.append(Target.of(f"{what}: share of the fit", "2% or less", f"{share:.1%}", share <= 0.02))
    header = "Steps", "Fit, s", "Median lag, s", "Longest lag, s", "Other threads, s", "Opening and result, s", "Share"
    return Section("The live view's lag and cost", table(header, rows), targets)
