"""Fail unless the package and the README are exactly what the notebooks export, and the notebooks are clean."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from readme import readme

ROOT = Path(__file__).resolve().parent.parent


def contents(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("nbtrain/**/*.py"), *root.glob("nbs/**/*.ipynb")]
    return {file.relative_to(root): file.read_bytes() for file in files if ".ipynb_checkpoints" not in file.parts}


def drifted() -> list[Path]:
    """Export from nothing, in a copy, so that the working tree is never touched."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch).resolve() / ROOT.name
        shutil.copytree(ROOT / "nbs", copy / "nbs", symlinks=True)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for command in ("nbdev-clean", "nbdev-export"):
            subprocess.run([command], cwd=copy, check=True)
        ours, fresh = contents(ROOT), contents(copy)
    ours[Path("README.md")], fresh[Path("README.md")] = (ROOT / "README.md").read_bytes(), readme().encode()
    return sorted(path for path in ours.keys() | fresh.keys() if ours.get(path) != fresh.get(path))


if __name__ == "__main__":
    if paths := drifted():
        sys.exit("Not what the notebooks give; edit them and run `make export`:\n" + "\n".join(map(str, paths)))
    print("The package and the README match the notebooks.")
