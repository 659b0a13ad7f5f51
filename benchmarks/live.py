"""The live view on, against off, in a real kernel."""

from dataclasses import asdict
from functools import partial

import torch.nn.functional as F

from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.kernel import kernel
from benchmarks.setting import Setting
from benchmarks.stopwatch import timed
from benchmarks.workloads import MLP_64
from nbtrain import Trainer, accuracy


def fit(setting: Setting, progress: str | bool, epochs: int) -> dict[str, float]:
    """The cost of a fit that is validated at each epoch."""
    options = {"metrics": {"acc": accuracy}, "device": setting.device, "progress": progress}
    trainer = Trainer(MLP_64.model(), F.cross_entropy, **options)  # type: ignore[arg-type]
    train = partial(trainer.fit, MLP_64.loader(), MLP_64.ready_made("cpu")[:20], epochs=epochs)
    return asdict(timed(train, epochs * MLP_64.batches, setting.now))


def live(setting: Setting) -> Section:
    """The live view on against off, in a Jupyter kernel"""
    epochs = 10 if setting.quick else 60
    with kernel(setting) as call:
        call(fit, False, 10)  # what torch imports at its first step is not the view's cost
        first = call(fit, "widget", 10)["total"] - call(fit, "widget", 10)["total"]
        views = {name: partial(call, fit, name, epochs) for name in ("widget", "html")}
        costs = interleaved(
            {"widget": views["widget"], "off": partial(call, fit, False, epochs), **views}, setting.repeats(5)
        )
    total, step, fixed = ({name: [cost[key] for cost in own] for name, own in costs.items()} for key in KEYS)
    rows = [
        [
            name,
            f"{Spread.of(total[name]).median:.1f}",
            *("1" if name == "off" else f"{paired(each[name], each['off']):.2f}" for each in (step, total)),
            f"{round(1e3 * Spread.of(fixed[name]).median):,}",
        ]
        for name in ("off", *views)
    ]
    header = ("View", "Seconds a fit", "A step, against off", "The whole fit, against off", "Fixed cost, ms")
    text = f"{table(header, rows)}\n\nA kernel's first view takes {first:.1f} s more, to import what it draws with."
    targets = [
        Target.at_most(f"Live view on, against off: {what}", 1.05, paired(each["widget"], each["off"]))
        for what, each in {"per step": step, f"a whole fit of {epochs * MLP_64.batches:,} steps": total}.items()
    ]
    return Section("The live view", text, targets)


KEYS = ("total", "step", "fixed")
