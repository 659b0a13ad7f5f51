"""What saving costs when an epoch is one small batch."""

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.hugging_face import hugging_face
from benchmarks.setting import Setting
from nbtrain import Trainer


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
    header = ("Validation", "Loop", "Epochs", "An epoch, ms", "Saving against not", "Written, MB")
    return Section("Short epochs", table(header, rows), targets)
