"""What pyproject.toml declares is what the code imports. `make package` tries the wheel itself."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf8"))["project"]
NODES = [node for path in ROOT.glob("nbtrain/**/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
INSTALLED = packages_distributions()


def declared(requirements):
    return {re.match(r"[\w-]+", each)[0] for each in requirements}


def distributions(modules):
    tops = {module.partition(".")[0] for module in modules} - {"nbtrain", *sys.stdlib_module_names}
    return {INSTALLED[top][0].lower() for top in tops}


def test_the_dependencies_are_what_is_imported():
    modules = [alias.name for node in NODES if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in NODES if isinstance(node, ast.ImportFrom) and not node.level]
    assert distributions(modules) - {"ipython"} == declared(PROJECT["dependencies"])  # IPython is the kernel's own


def test_each_optional_import_names_an_extra_that_brings_it():
    calls = [node for node in NODES if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require"]
    assert calls
    for call in calls:
        module, extra = (each.value for each in (*call.args, *(keyword.value for keyword in call.keywords)))
        assert distributions([module]) <= declared(PROJECT["optional-dependencies"][extra] + PROJECT["dependencies"])
