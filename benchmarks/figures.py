"""From timings to figures, and from figures to Markdown."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Spread:
    """A median, and the quartiles around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        low, median, high = statistics.quantiles(ordered, method="inclusive") if ordered[1:] else ordered * 3
        return cls(median, low, high)

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def paired(ours: Sequence[float], theirs: Sequence[float]) -> Spread:
    """The ratios round by round, in which a slow spell of the machine cancels."""
    return Spread.of(one / other for one, other in zip(ours, theirs, strict=True))


def interleaved(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender's result in each round. Every other round runs backwards, so that a drift favours none."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


@dataclass
class Target:
    what: str
    target: str
    measured: str
    verdict: str

    @classmethod
    def of(cls, what: str, target: str, measured: str, is_met: bool) -> "Target":
        return cls(what, target, measured, "met" if is_met else "**missed**")

    @classmethod
    def at_most(cls, what: str, limit: float, measured: Spread, unit: str = "", digits: int = 2) -> "Target":
        """The median decides, before it is rounded."""
        target = f"{limit:.{digits}f}{unit} or less"
        return cls.of(what, target, f"{measured:.{digits + 1}f}{unit}", measured.median <= limit)


@dataclass
class Section:
    """What one part found."""

    title: str
    text: str
    targets: list[Target] = field(default_factory=list)
