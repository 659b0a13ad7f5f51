"""What importing `Trainer` costs beyond torch."""

import json
import os
import subprocess
import sys

from benchmarks.figures import Section, Spread, Target
from benchmarks.setting import ROOT, Setting

HEAVY = ("matplotlib", "ipywidgets")
CODE = """
import json, sys, time, torch
start = time.{clock}()
from nbtrain import Trainer
print(json.dumps([time.{clock}() - start, list(sys.modules)]))
"""


def import_once(cpu_time: bool = False) -> tuple[float, list[str]]:
    """The seconds that it takes in a new process, and the modules that are then loaded."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    code = CODE.format(clock="process_time" if cpu_time else "perf_counter")
    seconds, modules = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment))
    return seconds, modules


def importing(setting: Setting) -> Section:
    """Importing `Trainer`, beyond torch"""
    _, modules = import_once()  # this one writes the bytecode
    seconds = Spread.of(import_once(setting.cpu_time)[0] for _ in range(setting.repeats(7)))
    heavy = [name for name in HEAVY if name in modules]
    targets = [
        Target.at_most("Importing `Trainer`, beyond torch", 0.15, seconds, " s"),
        Target.of("What that imports", "no matplotlib or ipywidgets", ", ".join(heavy) or "neither", not heavy),
    ]
    return Section("Importing", "", targets)
