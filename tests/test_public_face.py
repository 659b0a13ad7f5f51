"""The public names and signatures are those of `public_face.txt`, and each is documented.

scripts/public.py says what is public. To record an addition: `RECORD=1 pytest tests/test_public_face.py`.
"""

import ast
import dataclasses
import enum
import inspect
import json
import os
import re
import textwrap
from pathlib import Path

import pytest
from fastcore.docments import docments
from public import KINDS, NEVER_MADE, constructor, homes, is_public, members, public_things

from nbtrain import cli, script
from nbtrain.preflight import Preflight

RECORD = Path(__file__).with_name("public_face.txt")
NOTEBOOKS = Path(__file__).parents[1] / "nbs"
HEADING = "# What nbtrain promises to keep; all else is private. See test_public_face.py.\n"


class Text(str):
    __repr__ = str.__str__


def signature(function):
    """The parameters and their defaults. Annotations are left out: they print differently from version to version."""
    shown = []
    for each in inspect.signature(function).parameters.values():
        default = each.default.value if isinstance(each.default, enum.Enum) else each.default
        default = Text("...") if repr(default) == "<factory>" else default
        shown.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(shown[1:] if shown and shown[0].name in ("self", "cls") else shown))


def lines_of(name, thing):
    if not inspect.isclass(thing):
        yield name, signature(thing)
        return
    init = None if thing.__name__ in NEVER_MADE else constructor(thing)
    yield name, signature(init) if init else ""
    for base in thing.__mro__[1:]:
        if base.__name__ in KINDS or (is_public(base) and issubclass(base, Exception)):
            yield f"{name} is a {base.__name__}", ""
    for member, value in members(thing).items():
        yield f"{name}.{member}", signature(value) if inspect.isfunction(value) else ""


def face():
    """Each promise, with its signature if it has one."""
    lines = {}
    for name, thing in public_things().items():
        home = next(home for home, each in homes().items() if each is thing)
        lines |= dict(lines_of(name, thing)) if name == home else {f"{name} is {home}": ""}
    for preset in ("default", "standard", "comprehensive"):
        lines |= {f"Preflight.{preset} has the check {name}": "" for name in getattr(Preflight, preset)().names}
    for command in cli._COMMANDS:
        lines[f"$ nbtrain {command}"] = ""
        for action in cli._parser(command)._actions:
            if (word := (action.option_strings or [action.dest.upper()])[-1]) not in ("--help", "--pdb", "--xtra"):
                lines[f"$ nbtrain {command} {word}"] = ""
    return lines | {f"$ script.py --{name.replace('_', '-')}": "" for name in script.STANDARD}


def read_record():
    lines = [line for line in RECORD.read_text(encoding="utf8").splitlines() if line and line[0] != "#"]
    return {name: "(" * bool(rest) + rest for name, _, rest in (line.partition("(") for line in lines)}


def parameters(text):
    """A signature of the record, as `inspect` has it."""
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters


def is_compatible(old, new):
    """Whether each call that `old` takes means the same under `new`."""
    if not old or not new:
        return not old
    before, now = parameters(old), parameters(new)
    for place, each in enumerate(before.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            kept = [other for other in now.values() if other.kind == each.kind]
        else:
            kept = [other for other in now.values() if other.name == each.name]
        if not kept or each.default not in (each.empty, kept[0].default):
            return False
        if kept[0].kind not in (each.kind, each.POSITIONAL_OR_KEYWORD):
            return False
        if each.kind < each.KEYWORD_ONLY and list(now).index(kept[0].name) != place:
            return False
    added = [each for name, each in now.items() if name not in before]
    return all(each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in added)


def breaks(old, new):
    gone = [f"gone: {name}{old[name]}" for name in old if name not in new]
    changed = [name for name in old if name in new and not is_compatible(old[name], new[name])]
    return gone + [f"changed: {name}{old[name]} is now {new[name]}" for name in changed]


def test_no_promise_is_broken():
    found = breaks(read_record(), face())
    assert not found, "\n".join([*found, f"This breaks users' code. If it is meant, delete it in {RECORD.name}."])


def test_additions_are_recorded():
    if os.environ.get("RECORD") and not breaks(read_record(), face()):
        RECORD.write_text(HEADING + "".join(f"{name}{text}\n" for name, text in face().items()), "utf8", newline="\n")
    old = read_record()
    added = [name + text for name, text in face().items() if old.get(name) != text]
    advice = "Make these private, or promise to keep them: RECORD=1 pytest tests/test_public_face.py"
    assert not added, "\n".join([*added, advice])


@pytest.mark.parametrize(
    ("new", "is_fine"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, c=2, e=3)", True),
        ("(a=0, b=1, c=2, **others)", True),
        ("(a, b=1)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("", False),
    ],
)
def test_what_counts_as_a_break(new, is_fine):
    assert bool(breaks({"f": "(a, b=1, *, c=2)"}, {"f": new})) != is_fine


def undescribed(function, *docstrings):
    """The parameters that have no comment, and that the docstrings do not name."""
    comments, words = docments(function, args_kwargs=True), " ".join(filter(None, docstrings))
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls", "state")]
    return [name for name in names if not comments.get(name) and not re.search(rf"`\**{name}\b", words)]


def own_docstring(thing):
    """Not one that is inherited, or that `dataclass` made up."""
    if not inspect.isclass(thing):
        return thing.__doc__
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0])


def gaps(name, thing):
    if not (docstring := own_docstring(thing)):
        yield f"{name} has no docstring"
    if inspect.isfunction(thing):
        yield from (f"{name} does not describe {each}" for each in undescribed(thing, docstring))
    if not inspect.isclass(thing):
        return
    if (init := constructor(thing)) and thing.__name__ not in NEVER_MADE:
        maker = thing if dataclasses.is_dataclass(thing) else init
        yield from (f"{name} does not describe {each}" for each in undescribed(maker, docstring))
    for member, value in members(thing).items():
        if value is not None:
            yield from gaps(f"{name}.{member}", value)


def test_every_name_is_described():
    found = [gap for name, thing in homes().items() for gap in gaps(name, thing)]
    assert not found, "\n".join(found)


def names_in_examples():
    """The names that the docs' visible code uses, other than to import them."""
    used = set()
    for path in NOTEBOOKS.rglob("*.ipynb"):
        for cell in json.loads(path.read_text(encoding="utf8"))["cells"]:
            code = "".join(cell["source"])
            if cell["cell_type"] == "code" and not re.search(r"^#\s*\|\s*(export|hide|echo: false)", code, re.M):
                nodes = ast.walk(ast.parse(re.sub(r"^[%!].*", "", code, flags=re.M)))
                used |= {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    return used


def test_every_name_has_an_example():
    used = names_in_examples()
    lacking = [name for name in homes() if "." in name and name.rpartition(".")[2] not in used]
    assert not lacking, f"No example in nbs/ uses {', '.join(lacking)}"
