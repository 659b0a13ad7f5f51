"""Edit a notebook as a Python file in $EDITOR, then format, clean and export it."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

KERNEL = '{"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}'
JUPYTEXT = ("jupytext", "--quiet", "--opt", "comment_magics=false")  # or `#!/bin/bash` in Markdown loses its `#`
BLANK = "# %% [markdown]\n# # Title\n#\n# > Summary\n\n# %%\n#| default_exp {module}\n"


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def edit(notebook: Path) -> None:
    scratch = Path(tempfile.mkdtemp()) / f"{notebook.stem}.py"
    if notebook.exists():
        run(*JUPYTEXT, "--to", "py:percent", "--output", scratch, notebook)
    else:
        module = notebook.resolve().relative_to(Path("nbs").resolve()).with_suffix("")
        scratch.write_text(BLANK.format(module=".".join(module.parts)))
        notebook.parent.mkdir(parents=True, exist_ok=True)
    try:
        run(*shlex.split(os.environ.get("EDITOR", "vi")), scratch)
        # --update keeps the ids and outputs of the cells.
        convert = (*JUPYTEXT, "--update", "--from", "py:percent", "--to", "ipynb")
        run(*convert, "--update-metadata", KERNEL, "--output", notebook, scratch)
    except subprocess.CalledProcessError:
        sys.exit(f"{notebook} is unchanged. Your text is in {scratch}.")
    scratch.unlink()
    scratch.parent.rmdir()
    run("jupytext", "--quiet", "--update-metadata", '{"jupytext": null}', notebook)  # where it recorded that option
    run("ruff", "format", "--quiet", notebook)
    run("nbdev-clean", "--fname", notebook)
    run("nbdev-export")
    run(sys.executable, Path(__file__).with_name("readme.py"))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].endswith(".ipynb"):
        sys.exit("usage: make edit NB=nbs/NAME.ipynb")
    edit(Path(sys.argv[1]))
