"""The cost of a step: with the defaults, like for like, and compiled."""

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import loops
from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.setting import Setting
from benchmarks.stopwatch import Cost, timed
from benchmarks.workloads import CNN, MLP_64, MLP_256, MLP_512, TRANSFORMER, Workload

EPOCHS, PLAIN, OURS = 2, "plain loop", "nbtrain"
HEADER = ("Workload", "Loop", "µs a step", "Against the plain loop", "Fixed cost, ms")
Costs = dict[str, list[Cost]]


def race(setting: Setting, workload: Workload, data: Any, entrants: Mapping[str, loops.Loop], rounds: int) -> Costs:
    """Each entrant's costs, after an epoch that pays for imports, caches and compiling."""

    def run(loop: loops.Loop) -> Cost:
        train = partial(loop, workload.model(), data, EPOCHS, setting.device)
        plain = loops.yardstick(workload.model(), data, setting.device)
        return timed(train, EPOCHS * workload.batches, plain, setting.now)

    with contextlib.redirect_stdout(io.StringIO()):
        for loop in entrants.values():
            loop(workload.model(), data, 1, setting.device)
        return interleaved({name: partial(run, loop) for name, loop in entrants.items()}, setting.repeats(rounds))


def ratios(costs: Costs, name: str = OURS) -> list[float]:
    return [cost.ratio for cost in costs[name]]


def rows(title: str, costs: Costs) -> Iterator[list[str]]:
    for name, own in costs.items():
        step, fixed = Spread.of(cost.step for cost in own), Spread.of(cost.fixed for cost in own)
        against = f"{Spread.of(ratios(costs, name)):.2f}"
        yield [title * (name == PLAIN), name, f"{1e6 * step.median:,.0f}", against, f"{round(1e3 * fixed.median):,}"]


def _rivals() -> Mapping[str, loops.Loop]:
    try:
        from benchmarks.rivals import RIVALS
    except ModuleNotFoundError as error:  # `make gpu` uses an environment as it finds it
        print(f"The rivals are left out, for want of {error.name}.", file=sys.stderr)
        return {}
    return RIVALS


def defaults(setting: Setting) -> Section:
    """The default Trainer beside the usual loop and the rivals"""
    entrants: dict[str, Any] = {PLAIN: loops.plain, OURS: loops.default, **_rivals()}
    fused = {f"{name}, fused AdamW": partial(loop, fused=True) for name, loop in entrants.items() if name != OURS}
    found = {MLP_64: race(setting, MLP_64, MLP_64.loader(), entrants | fused | {"loop tuned by hand": loops.tuned}, 7)}
    found |= {each: race(setting, each, each.loader(), entrants, 3) for each in (MLP_512, CNN, TRANSFORMER)}
    what, ours = "Width-64 MLP, default Trainer, per step, against", ratios(found[MLP_64])
    targets = [Target.at_most(f"{what} the usual loop", 0.65, Spread.of(ours))]
    if "Lightning" in entrants:
        targets.append(Target.at_most(f"{what} Lightning", 1 / 3, paired(ours, ratios(found[MLP_64], "Lightning"))))
    text = table(HEADER, [row for each, costs in found.items() for row in rows(each.name, costs)])
    return Section("With the defaults", text, targets)


def like(setting: Setting) -> Section:
    """The same optimizer and ready-made batches: what the safeguards cost"""
    entrants: dict[str, loops.Loop] = {PLAIN: loops.plain, OURS: loops.like_for_like}
    more: dict[str, loops.Loop] = {f"{OURS}, guard off": partial(loops.like_for_like, on_nonfinite="ignore")}
    more[f"{PLAIN}, guard and history by hand"] = loops.guarded
    lines: list[list[str]] = []
    targets = []
    for workload, limit in {MLP_64: None, MLP_256: 1.10, CNN: 1.02, TRANSFORMER: 1.02}.items():
        own = entrants | more if workload is MLP_256 else entrants
        costs = race(setting, workload, workload.ready_made(setting.device), own, 7)
        lines += rows(workload.name, costs)
        targets += [Target.at_most(f"Like for like: {workload.name}", limit, Spread.of(ratios(costs)))] if limit else []
    return Section("Like for like", table(HEADER, lines), targets)


def _plain_compiled(model: nn.Module, *rest: Any) -> None:
    loops.plain(torch.compile(model), *rest)  # type: ignore[arg-type]


def compiled(setting: Setting) -> Section:
    """`compile=True`, beside the usual loop with and without `torch.compile`"""
    entrants: dict[str, loops.Loop] = {PLAIN: loops.plain, f"{PLAIN}, compiled": _plain_compiled, OURS: loops.default}
    entrants[f"{OURS}, compile=True"] = partial(loops.default, compile=True)
    costs = race(setting, MLP_512, MLP_512.loader(), entrants, 5)
    return Section("Compiled", table(HEADER, rows(MLP_512.name, costs)))
