"""How long training stands still for a large checkpoint."""

import tempfile
import time
import warnings
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint import async_save

from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.setting import Setting
from nbtrain import Checkpoints, Every, Last, State, Trainer

WIDTH = 1024
BYTES_A_LAYER = 3 * 4 * WIDTH * (WIDTH + 1)  # weights and AdamW's two moments


class Race(Checkpoints):
    """Saves after each step: nbtrain's way, and the two others. Each write ends before the next pause begins."""

    def __init__(self, setting: Setting, folder: Path) -> None:
        super().__init__(Every(steps=1), Last(1))
        self.now, self.folder = replace(setting, cpu_time=False).now, folder  # a pause is mostly waiting
        self.pauses: dict[str, list[float]] = {}

    def _ours(self, state: State) -> float:
        start = self.now()
        super().on_batch_end(state)
        pause = self.now() - start
        self.store.wait()
        return pause

    def _theirs(self, save: Any, state: State) -> float:
        start = self.now()
        pending = save({"model": state.model.state_dict(), "optimizer": state.optimizer.state_dict()})
        pause = self.now() - start
        if isinstance(pending, Future):
            pending.result()
        return pause

    def _torch_save(self, saved: dict[str, Any]) -> None:
        torch.save(saved, self.folder / f"{time.monotonic_ns()}.pt")

    def _async_save(self, saved: dict[str, Any]) -> Any:
        return async_save(saved, checkpoint_id=self.folder / "distributed", no_dist=True)

    def on_batch_end(self, state: State) -> None:
        savers = {
            "nbtrain": lambda: self._ours(state),
            "`async_save`": lambda: self._theirs(self._async_save, state),
            "`torch.save`": lambda: self._theirs(self._torch_save, state),
        }
        for name, pauses in interleaved(savers, 1).items():
            self.pauses.setdefault(name, []).extend(pauses)
        for file in self.folder.glob("*.pt"):
            file.unlink()


def saving(setting: Setting) -> Section:
    """The pause for a 500 MB checkpoint"""
    layers = round((50e6 if setting.quick else 500e6) / BYTES_A_LAYER)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.distributed")  # that there is one process, and an older save
        race = Race(setting, Path(folder))
        options: dict[str, Any] = {"device": setting.device, "preflight": False, "progress": False}
        trainer = Trainer(model, F.mse_loss, callbacks=[race], dir=Path(folder, "run"), **options)
        trainer.fit([(torch.randn(2, WIDTH), torch.randn(2, WIDTH))] * 100, steps=1 + setting.repeats(7))
    later = {name: pauses[1:] for name, pauses in race.pauses.items()}
    rows = [
        [name, f"{1e3 * pauses[0]:,.0f}", f"{Spread.of(1e3 * each for each in later[name]):,.0f}"]
        for name, pauses in race.pauses.items()
    ]
    what = f"Pause for a {layers * BYTES_A_LAYER / 1e6:.0f} MB checkpoint, after the first, against"
    limits = {"`torch.save`": 0.15, "`async_save`": 1.0}
    targets = [Target.at_most(f"{what} {name}", limits[name], paired(later["nbtrain"], later[name])) for name in limits]
    return Section("Saving", table(("Saver", "First pause, ms", "Later pauses, ms"), rows), targets)
