"""Kill a run at random moments, again and again, and require the weights and history of one that was left alone.

    python benchmarks/soak.py [KILLS]

The run has loader workers, augmentation, dropout, BatchNorm, accumulation, a schedule and two fits, and saves every
third step, so that many kills fall inside a save. Needs a POSIX system.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import Checkpoints, DebugCallback, Every, Trainer, accuracy, load_run, one_cycle
from nbtrain.testing import toy_data, toy_model


class Noisy(TensorDataset):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(4) + 0.1 * random.random(), label


def script(folder: Path, epochs: int, has_trained: Any) -> None:
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    train = DataLoader(Noisy(*toy_data(200)), 8, shuffle=True, num_workers=2)
    valid = DataLoader(TensorDataset(*toy_data(seed=1)), 32)
    callbacks = [Checkpoints(when=Every(steps=3)), DebugCallback("after_step", lambda state: has_trained.send(None))]
    options = {"metrics": {"acc": accuracy}, "accumulate": 2, "seed": 0, "progress": False}
    trainer = Trainer(toy_model(), F.cross_entropy, callbacks=callbacks, dir=folder, resume=True, **options)
    trainer.fit(train, valid, epochs=epochs, lr=0.01, schedule=one_cycle())
    trainer.fit(epochs=epochs, lr=0.001)


def attempt(context: Any, folder: Path, epochs: int, chance: random.Random | None) -> int:
    """Run the script and give its exit code. With `chance`, kill it after a few steps and a fraction of another."""
    steps, has_trained = context.Pipe(duplex=False)
    process = context.Process(target=script, args=(folder, epochs, has_trained))
    process.start()
    has_trained.close()
    try:
        for _ in range(chance.randint(1, 12) if chance else sys.maxsize):
            steps.recv()
        time.sleep(chance.uniform(0, 0.01) if chance else 0)
        os.killpg(process.pid, signal.SIGKILL)
    except EOFError:
        pass
    process.join()
    return process.exitcode


def results(folder: Path) -> list[Any]:
    runs = [load_run(folder, fit) for fit in (0, 1)]
    histories = [
        {key: run.history[key] for key in run.history if not key.startswith(("time", "memory"))} for run in runs
    ]
    weights = [{key: value.tolist() for key, value in each["model"].items()} for each in (runs[1].last, runs[1].best)]
    return [histories, weights]


def main(kills: int) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "nbtrain"])
    epochs, chance, in_saves = max(1, kills // 2), random.Random(0), 0  # 13 steps an epoch: more than the kills allow
    with tempfile.TemporaryDirectory() as scratch:
        smooth, bumpy = Path(scratch, "smooth"), Path(scratch, "bumpy")
        for kill in range(kills):
            if (code := attempt(context, bumpy, epochs, chance)) != -signal.SIGKILL:
                sys.exit(f"Attempt {kill + 1} ended by itself, with {code}.")
            in_saves += any(bumpy.rglob("*.partial"))
        if attempt(context, bumpy, epochs, None) or attempt(context, smooth, epochs, None):
            sys.exit("A run that was left alone failed.")
        if results(smooth) != results(bumpy):
            sys.exit("The killed run differs.")
        steps = load_run(bumpy).last.step
        print(f"{kills} kills ({in_saves} inside a write) in {steps} steps: identical weights and history")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
