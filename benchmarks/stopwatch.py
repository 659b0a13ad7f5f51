"""Time any training loop from outside, and tell its fixed cost from its cost per step.

A machine's speed drifts by more than the few percent that are at stake. So the loop is stopped after each twentieth of
its steps, by torch's own hook on all optimizers, and the plain loop takes a turn.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

LAPS = 20


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    total: float
    step: float
    fixed: float
    plain: float  # a step of the plain loop, meanwhile

    @property
    def ratio(self) -> float:
        return self.step / self.plain

    @classmethod
    def of(cls, seconds: float, steps: int, turns: Sequence[tuple[float, float]], lap: int, turn: int) -> "Cost":
        """From the start and end of the plain loop's `turns`, each of `turn` steps, which come after each `lap`."""
        laps = list(pairwise(turns[1 - LAPS :]))  # before them lie the set-up, any trial steps and the first steps
        step = sum(start - before for (_, before), (start, _) in laps) / (len(laps) * lap)
        plain = sum(end - start for _, (start, end) in laps) / (len(laps) * turn)
        total = seconds - sum(end - start for start, end in turns)
        return cls(total, step, total - steps * step, plain)


def timed(
    train: Callable[[], object], steps: int, plain: Iterator[None], now: Callable[[], float], share: float = 1
) -> Cost:
    """The cost of `train`, which takes `steps` steps. `plain` yields after each step, and takes a `share` as many."""
    if steps < LAPS:
        raise ValueError(f"Timing needs at least {LAPS} steps, not {steps}.")
    lap, taken, is_plain, turns = steps // LAPS, 0, False, []
    turn = math.ceil(share * lap)

    def count(*_: object) -> None:
        nonlocal taken, is_plain
        if is_plain:
            return
        taken += 1
        if taken % lap == 0:
            start, is_plain = now(), True
            with torch.enable_grad():
                list(islice(plain, turn))
            turns.append((start, now()))
            is_plain = False

    gc.collect()  # so that nobody pays for another's garbage
    with register_optimizer_step_post_hook(count):
        start = now()
        train()
        seconds = now() - start
    if taken < steps:
        raise RuntimeError(f"The loop took {taken} steps, not {steps}.")
    return Cost.of(seconds, steps, turns, lap, turn)
