"""What it costs to see what a job changes, and what it was made from."""

import multiprocessing
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.figures import Section, Spread, Target, table
from benchmarks.setting import Setting
from nbtrain import DebugCallback, State, Trainer

# The ways into the two mechanisms, for a fit without validation. Each is named where it is looked up.
ENTRIES = (
    "engine.survey.Survey.__init__",
    "engine.carried.Carried.begin",
    "engine.carried.Carried.remember",
    "engine.carried.Carried.state_dict",
    "engine.carried.Carried.end",
    "base.reshaping.Shapes.begin",
    "base.reshaping.Shapes.changed",
    "fit.assembly.made_from",
    "fit.settings.reads_of",
    "fit.running.note_leftovers",
)
FIRST_STEPS = 2  # which are observed, and so belong to the start


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers))
        self.head = nn.Linear(width, 10)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            inputs = layer(inputs)
        return self.head(inputs)


class Recurrent(nn.Module):
    """Carries a hidden state and a count from step to step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell, self.hidden, self.calls = nn.GRUCell(width, 10), torch.zeros(2, 10), 0

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = self.cell(inputs, self.hidden.to(inputs.device))
        self.hidden, self.calls = outputs.detach(), self.calls + 1
        return outputs * min(1, self.calls / 10)


class Meter:
    """The seconds spent in `ENTRIES`, by the stage of the fit."""

    def __init__(self, now: Callable[[], float], steps: int) -> None:
        self.now, self.steps, self.stage, self.is_inside = now, steps, "start", False
        self.seconds: dict[str, float] = dict.fromkeys(("start", "steps", "end"), 0.0)
        self.calls = Counter[str]()

    def advance(self, state: State) -> None:
        self.stage = "end" if state.step == self.steps else "steps" if state.step >= FIRST_STEPS else "start"

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any) -> Any:
            if self.is_inside:
                return function(*arguments)
            self.is_inside, start = True, self.now()
            try:
                return function(*arguments)
            finally:
                self.seconds[self.stage] += self.now() - start
                self.calls[self.stage] += 1
                self.is_inside = False

        return timed

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in (f"nbtrain.{each}" for each in ENTRIES):
                patches.enter_context(patch(name, self._timed(resolve_name(name))))
            yield


def metered(setting: Setting, model: nn.Module, width: int, steps: int) -> Meter:
    """A fit with a folder, which saves once, at its end."""
    meter, data = Meter(setting.now, steps), [(torch.randn(2, width), torch.arange(2))] * steps
    with tempfile.TemporaryDirectory() as folder, meter.running():
        options: dict[str, Any] = {"device": setting.device, "dir": folder, "progress": False}
        callbacks = [DebugCallback("on_batch_end", meter.advance)]
        trainer = Trainer(model, F.cross_entropy, torch.optim.SGD, callbacks=callbacks, preflight=False, **options)
        trainer.fit(data, steps=steps)
    return meter


def _large(setting: Setting) -> tuple[int, dict[str, float]]:
    setting.apply()
    width = 64 if setting.quick else 768
    model = Encoder(width, 15)
    return sum(each.numel() for each in model.parameters()), metered(setting, model, width, FIRST_STEPS + 1).seconds


def watching(setting: Setting) -> Section:
    """Finding a job's state and describing it: at the start, and in a step"""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        sizes, rounds = zip(*fresh.map(_large, [setting] * setting.repeats(7)))  # nothing is cached from before
    start, end = (Spread.of(1e3 * each[stage] for each in rounds) for stage in ("start", "end"))
    steps, name = 100 if setting.quick else 2000, f"{sizes[0] / 1e6:.0f}M parameters"
    plain, carrying = (metered(setting, model, 16, FIRST_STEPS + steps) for model in (Encoder(16, 1), Recurrent(16)))
    each_step = 1e6 * carrying.seconds["steps"] / steps
    rows = [
        [f"At the start, {name}", f"{start:.0f} ms"],
        ["At its last save and its end", f"{end:.0f} ms"],
        ["In a step that changes only the model's weights and buffers", f"{plain.calls['steps']} calls"],
        ["In a step that also changes a hidden state and a count", f"{each_step:.0f} µs"],
    ]
    targets = [
        Target.at_most(f"Finding and describing, at the start, {name}", 100, start, " ms", 0),
        Target.of("The same, in a step", "nothing", f"{plain.calls['steps']} calls", not plain.calls["steps"]),
        Target.of("The same, with state to put back", "nothing", f"{each_step:.0f} µs", not carrying.calls["steps"]),
    ]
    return Section("Finding state and edits", table(("When", "Cost"), rows), targets)
