"""Time any training loop from outside, and tell its fixed cost from its cost per step."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.optim.optimizer import register_optimizer_step_post_hook

LAPS = 10


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    total: float
    step: float
    fixed: float

    @classmethod
    def of(cls, total: float, steps: int, stamps: Sequence[float], lap: int) -> "Cost":
        """From `stamps`, `lap` steps apart. Only the last count: before them lie the set-up and any trial steps."""
        step = (stamps[-1] - stamps[1 - LAPS]) / ((LAPS - 2) * lap)
        return cls(total, step, total - steps * step)


def timed(train: Callable[[], object], steps: int, now: Callable[[], float]) -> Cost:
    """The cost of `train`, which takes `steps` steps. torch's own hook on all optimizers reads the clock once a lap."""
    if steps < LAPS:
        raise ValueError(f"Timing needs at least {LAPS} steps, not {steps}.")
    lap, taken, stamps = steps // LAPS, 0, []

    def count(*_: object) -> None:
        nonlocal taken
        taken += 1
        if taken % lap == 0:
            stamps.append(now())

    gc.collect()  # so that nobody pays for another's garbage
    with register_optimizer_step_post_hook(count):
        start = now()
        train()
        total = now() - start
    if taken < steps:
        raise RuntimeError(f"The loop took {taken} steps, not {steps}.")
    return Cost.of(total, steps, stamps, lap)
