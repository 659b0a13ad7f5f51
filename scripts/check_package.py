"""Build the sdist and the wheel in dist/, and use them as a stranger would: in a new environment, outside the checkout.

With --git, install from this repository's git URL, at its last commit, in place of the wheel.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
IMPORT_ALL = """
import importlib.metadata, importlib.util, pkgutil, sys, nbtrain
assert nbtrain.__file__.startswith(sys.prefix), nbtrain.__file__
assert nbtrain.__version__ == importlib.metadata.version("nbtrain")
assert importlib.util.find_spec("nbdev") is None, "nbdev was installed"
for module in pkgutil.walk_packages(nbtrain.__path__, "nbtrain."):
    importlib.import_module(module.name)
"""


def run(*command: str | Path, cwd: Path, fails: bool = False) -> str:
    """What the command printed. It finds the programs of `cwd`'s environment first, and nothing of the checkout."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    environment["PATH"] = f"{cwd / 'env' / 'bin'}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if bool(done.returncode) != fails:
        sys.exit(f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def build() -> Path:
    """The wheel, which is built from the sdist."""
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "-m", "build", "--outdir", DIST, cwd=ROOT)
    (wheel,), (sdist,) = DIST.glob("*.whl"), DIST.glob("*.tar.gz")
    wanted = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("nbtrain/**/*.py")} | {"nbtrain/py.typed"}
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        held = {wheel: zipped.namelist(), sdist: [name.partition("/")[2] for name in tarred.getnames()]}
    for archive, names in held.items():
        if missing := wanted - set(names):
            sys.exit(f"{archive.name} lacks {', '.join(sorted(missing))}")
    return wheel


def use(url: str, folder: Path) -> None:
    venv.create(folder / "env", with_pip=True)
    install = ("python", "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt")
    run(*install, url, cwd=folder)
    run("python", "-c", IMPORT_ALL, cwd=folder)
    refusal = run("nbtrain", "demo", cwd=folder, fails=True)
    if not (advice := re.search(r"python -m pip install .*", refusal)) or "Traceback" in refusal:
        sys.exit(f"Without its extra, `nbtrain demo` should say what to install. It said:\n{refusal}")
    run(*advice[0].split(), "--no-compile", cwd=folder)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf8"), re.S)[0]
    (folder / "example.py").write_text(example, encoding="utf8")
    print("The README's example:", run("python", "example.py", cwd=folder).splitlines()[-1])
    print("nbtrain demo:", run("nbtrain", "demo", cwd=folder).splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true")
    url = f"git+{ROOT.as_uri()}" if parser.parse_args().git else build().as_uri()
    with tempfile.TemporaryDirectory() as scratch:
        use(url, Path(scratch).resolve())
