"""The live view on, against off, in a real kernel."""

from dataclasses import astuple
from functools import partial

import torch.nn.functional as F

from benchmarks.figures import Section, Spread, Target, interleaved, paired, table
from benchmarks.kernel import kernel
from benchmarks.loops import yardstick
from benchmarks.setting import Setting
from benchmarks.stopwatch import Cost, timed
from benchmarks.workloads import MLP_64
from nbtrain import Trainer, accuracy


def fit(setting: Setting, progress: str | bool, epochs: int) -> tuple[float, ...]:
    """The `Cost` of a fit that is validated at each epoch."""
    model, metrics = MLP_64.model(), {"acc": accuracy}
    trainer = Trainer(model, F.cross_entropy, metrics=metrics, device=setting.device, progress=progress)
    train = partial(trainer.fit, MLP_64.loader(), MLP_64.ready_made("cpu")[:20], epochs=epochs)
    plain = yardstick(MLP_64.model(), MLP_64.loader(), setting.device)
    # Short turns: the view takes its share of all the time that passes, theirs too.
    return astuple(timed(train, epochs * MLP_64.batches, plain, setting.now, share=0.05))


def live(setting: Setting) -> Section:
    """The live view on against off, in a Jupyter kernel"""
    epochs = 20 if setting.quick else 120
    with kernel(setting) as call:

        def cost(progress: str | bool, epochs: int = epochs) -> Cost:
            return Cost(*call(fit, progress, epochs))

        cost(False, 1)  # what torch imports at its first step is not the view's cost
        first, views = cost("auto", 1).total, {"off": partial(cost, False), "on": partial(cost, "auto")}
        # In a long fit, the fixed cost would be lost in the noise of the steps.
        short = interleaved({name: partial(view, 1) for name, view in views.items()}, setting.repeats(7))
        costs = interleaved(views, setting.repeats(3))
    first -= Spread.of(each.total for each in short["on"]).median
    step = paired(*([each.ratio for each in costs[name]] for name in ("on", "off")))
    whole = paired(*([each.total / each.plain for each in costs[name]] for name in ("on", "off")))
    rows = [
        [
            name,
            f"{Spread.of(each.total for each in own).median:.1f}",
            f"{Spread.of(1e6 * each.step for each in own).median:,.0f}",
            f"{round(Spread.of(1e3 * each.fixed for each in short[name]).median):,}",
        ]
        for name, own in costs.items()
    ]
    text = table(("View", "Seconds a fit", "µs a step", "Fixed cost, ms"), rows)
    text += f"\n\nA kernel's first view takes {first:.2f} s more, to import ipywidgets."
    what = "Live view on, against off"
    targets = [
        Target.at_most(f"{what}: per step", 1.02, step),
        Target.at_most(f"{what}: a whole fit of {epochs * MLP_64.batches:,} steps, not a kernel's first", 1.02, whole),
    ]
    return Section("The live view", text, targets)
