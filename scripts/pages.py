"""From the notebooks to the pages that Quarto renders. No notebook is run: a page shows the saved outputs."""

import ast
import importlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import entries
import public
from nbdev.frontmatter import md_frontmatter

Cell = dict[str, Any]
DIRECTIVE = re.compile(r"^#\s?\| *(\w+)(:?) *(.*)\n?", re.M)
INDEX_MARK = "<!-- The index of public names goes here, when the site is built. -->"


@dataclass
class Name:
    """A public name, and the cells that define it and first use it."""

    thing: Any
    package: str
    home: tuple[str, int] | None = None
    example: tuple[str, int] | None = None


def source(cell: Cell) -> str:
    return "".join(cell["source"])


def directives(cell: Cell) -> dict[str, str]:
    return {name: value for name, _, value in DIRECTIVE.findall(source(cell))} if cell["cell_type"] == "code" else {}


def is_exported(cell: Cell) -> bool:
    return not directives(cell).keys().isdisjoint({"export", "exporti", "exports"})


def is_example(cell: Cell) -> bool:
    is_unseen = not directives(cell).keys().isdisjoint({"hide", "default_exp", "echo"})
    return cell["cell_type"] == "code" and not is_exported(cell) and not is_unseen


def module_of(cells: list[Cell]) -> str | None:
    name = next(filter(None, (directives(cell).get("default_exp") for cell in cells)), None)
    return name and f"nbtrain.{name}".removesuffix(".__init__")


def read_notebooks(folder: Path) -> dict[str, list[Cell]]:
    """Each notebook's cells, by its path within `folder`."""
    paths = [path for path in sorted(folder.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
    return {path.relative_to(folder).as_posix(): json.loads(path.read_bytes())["cells"] for path in paths}


def locate(notebooks: dict[str, list[Cell]]) -> dict[str, Name]:
    """Where each public name is defined, and its example: in its own chapter if it has one there."""
    names: dict[str, Name] = {}
    for full, thing in public.public_things().items():
        package, _, name = full.rpartition(".")
        if name not in names or package == "nbtrain":
            names[name] = Name(thing, package)
    uses: dict[str, list[tuple[str, int]]] = {}
    for page, cells in notebooks.items():
        for number, cell in enumerate(cells):
            for name in names.keys() & entries.defined(source(cell)) if is_exported(cell) else ():
                if getattr(importlib.import_module(module_of(cells)), name) is names[name].thing:
                    names[name].home = page, number
            for name in names.keys() & entries.used(source(cell)) if is_example(cell) else ():
                uses.setdefault(name, []).append((page, number))
    for name, found in names.items():
        home = found.home and found.home[0]
        ranked = [((page != home, not page.startswith("guides/")), (page, at)) for page, at in uses.get(name, ())]
        found.example = min(ranked)[1] if ranked else None
    return names


def index(names: dict[str, Name]) -> str:
    """A table for each public package."""
    fulls = [full.rpartition(".") for full in public.public_things()]
    rows: dict[str, list[tuple[str, ...]]] = {package: [] for package, _, _ in fulls}
    for package, _, name in sorted(fulls, key=lambda parts: parts[2].lower()):
        found = names[name]
        example = f"[example](/{found.example[0]}#example-{found.example[1]})" if found.example else ""
        link = f"[`{name}`](/{found.home[0]}#{entries.anchor(name)})" if found.home else f"`{name}`"
        rows[package].append((link, entries.summary(found.thing), example))
    parts = []
    for package, each in rows.items():
        parts += [f"## `{package}`" if package else "## Types that you are handed"]
        parts += [entries.table(("Name", "Is", ""), each)]
    return "\n\n".join(parts)


def _text(text: str, kind: str = "markdown") -> Cell:
    return {"cell_type": kind, "metadata": {}, "source": text.splitlines(keepends=True)}


def _only_imports(code: str) -> bool:
    return (
        all(isinstance(node, ast.Import | ast.ImportFrom | ast.If) for node in ast.parse(code).body)
        and "import " in code
    )


def _listing(code: str, fold: str | None = None) -> Cell:
    block = f"`````python\n{code}\n`````"
    return _text(
        f"<details><summary>{fold}</summary>\n\n{block}\n\n</details>" if fold else f"::: source\n{block}\n:::"
    )


def _static(output: dict[str, Any]) -> dict[str, Any]:
    """Quarto loads scripts from another host for any HTML output, and not for the same HTML within Markdown."""
    if "text/html" not in output.get("data", {}):
        return output
    block = f"`````{{=html}}\n{''.join(output['data']['text/html'])}\n`````"
    return {**output, "data": {"text/markdown": block.splitlines(keepends=True)}, "metadata": {}}


def _cells(page: str, cells: list[Cell], names: dict[str, Name], shows_source: bool) -> Iterator[Cell]:
    examples, level = {found.example for found in names.values()}, 2
    for number, cell in list(enumerate(cells))[1:]:
        if cell["cell_type"] != "code":
            text = source(cell).replace("](../CONTRIBUTING.md", "](/CONTRIBUTING.md")
            level = 3 if re.search(r"^## ", text, re.M) else level  # entries belong to the chapter's own sections
            yield _text(text.replace(INDEX_MARK, index(names)) if INDEX_MARK in text else text)
            continue
        code = DIRECTIVE.sub(lambda match: match[0] if match[2] else "", source(cell)).strip()  # Quarto's have a colon
        if "hide" in directives(cell) or not code:
            continue
        if not is_exported(cell):
            if module_of(cells) and not shows_source and _only_imports(code) and "echo" not in directives(cell):
                yield _listing(code, "Imports for the examples")
                continue
            if (page, number) in examples:
                yield _text(f"::: {{#example-{number}}}\n:::")
            yield {**cell, "source": code.splitlines(keepends=True), "outputs": list(map(_static, cell["outputs"]))}
            continue
        defined = list(entries.defined(code))
        for name in defined:
            if name in names and names[name].home == (page, number):
                yield _text(entries.entry(name, names[name].thing, names[name].package, level))
        if shows_source:
            yield _listing(code, "Imports" if _only_imports(code) else None)
        elif not _only_imports(code) and "_all_" not in defined:
            yield _listing(code, "Source")


def page(name: str, cells: list[Cell], names: dict[str, Name], shows_source: bool) -> dict[str, Any]:
    """The notebook that Quarto is given. Unless it `shows_source`, the package's own code is folded away."""
    front = _text(f"---\n{json.dumps(md_frontmatter(source(cells[0])))}\n---", "raw")
    kernel = {"display_name": "python3", "language": "python", "name": "python3"}
    body = [front, *_cells(name, cells, names, shows_source)]
    return {"cells": body, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 4}
