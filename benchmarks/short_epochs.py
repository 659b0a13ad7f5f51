"""What saving costs when an epoch is one small batch."""

import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.hugging_face import hugging_face
from benchmarks.setting import Setting
from nbtrain import Checkpoints, Trainer
from nbtrain.checkpoint.disk import DiskCheckpoints
from nbtrain.checkpoint.record import Recorder


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.layers(inputs)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def plain(model: nn.Module, train: Any, valid: Any, epochs: int, folder: Path | None) -> None:
    """With a `folder`, it saves after each epoch."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(epochs):
        model(**train[0])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            [model(**batch) for batch in valid or ()]
        if folder:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")


def ours(model: nn.Module, train: Any, valid: Any, epochs: int, folder: Path | None) -> None:
    Trainer(model, lr=1e-4, dir=folder, device="cpu", progress=False).fit(train, valid, epochs=epochs)


def _written() -> float:
    counters = getattr(psutil.Process(), "io_counters", lambda: None)()
    return getattr(counters, "write_chars", float("nan"))


def timed(loop: Callable[..., None], epochs: int, validates: bool, saves: bool) -> tuple[float, float]:
    """The seconds of a whole fit, and the MB that it wrote."""
    torch.manual_seed(0)
    train, valid = ([{"inputs": x, "labels": x[:, :10].argmax(1)}] for x in torch.randn(2, 256, 64))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        start, before = time.perf_counter(), _written()
        loop(Classifier(), train, valid if validates else None, epochs, Path(folder) if saves else None)
        return time.perf_counter() - start, (_written() - before) / 1e6


def share_of_saving(epochs: int, validates: bool, saves: bool) -> float:
    """The part of a fit's time that goes to the savers, the recorder and the writing thread."""
    spent = [0.0]

    def metered(method: Callable[..., Any], clock: Callable[[], float]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = clock()
            try:
                return method(*arguments)
            finally:
                spent[0] += clock() - start

        return call

    hooks = ("on_train_begin", "on_batch_end", "on_valid_end", "on_epoch_end", "on_train_end")
    places: list[Any] = [(kind, hook, time.perf_counter) for kind in (Recorder, Checkpoints) for hook in hooks]
    with ExitStack() as stack:
        for kind, name, clock in [*places, (DiskCheckpoints, "_timed_write", time.thread_time)]:
            stack.enter_context(mock.patch.object(kind, name, metered(getattr(kind, name), clock)))
        seconds, _ = timed(ours, epochs, validates, saves)
    return spent[0] / seconds


def added_share(epochs: int, validates: bool, rounds: int) -> Spread:
    """In percent. Without a folder there are savers too, for `run.best`."""
    found = interleaved(
        {str(saves): partial(share_of_saving, epochs, validates, saves) for saves in (False, True)}, rounds
    )
    return Spread.of(100 * (saving - bare) for bare, saving in zip(*found.values()))


def short_epochs(setting: Setting) -> Section:
    """The cost of the default saving in a full-batch fit, on the CPU"""
    rows, targets, scale = [], [], 10 if setting.quick else 1
    loops = [("nbtrain", ours, 3000), ("Plain loop", plain, 200), ("Hugging Face Trainer", hugging_face, 50)]
    for validates in (False, True):
        how = "with" if validates else "without"
        for name, loop, epochs in loops:
            timed(loop, 3, validates, True)  # for the imports
            fits = {str(saves): partial(timed, loop, epochs // scale, validates, saves) for saves in (False, True)}
            found = interleaved(fits, setting.repeats(15))
            bare, saving = ([seconds for seconds, _ in found[key]] for key in fits)
            ratio, each = paired(saving, bare), Spread.of(bare).median / (epochs // scale)
            rows.append(
                [how, name, f"{epochs // scale:,}", f"{1e3 * each:.2f}", f"{ratio:.2f}", f"{found['True'][0][1]:,.0f}"]
            )
            if loop is ours:
                targets.append(Target.at_most(f"A full-batch fit {how} validation, `dir` against none", 1.05, ratio))
                share = added_share(epochs // scale, validates, setting.repeats(3))
                targets.append(Target.at_most("The same, the share of its time that saving adds", 5, share, "%", 0))
    header = ("Validation", "Loop", "Epochs", "An epoch, ms", "Saving against not", "Written, MB")
    return Section("Short epochs", table(header, rows), targets)
