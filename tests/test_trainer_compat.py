"""Each trainer's private names are in its adapter's _compat.py.

Those are read here rather than imported, so that each name that an upgrade removes fails a test of its own.
"""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules, resolve_name

import pytest

import speed_strategy

ROOT = Path(speed_strategy.__file__).parent
PACKAGES = {
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
    "composer": "composer",
}


def nodes(file):
    return ast.walk(ast.parse(file.read_text("utf-8")))


def members(file):
    assignments = (node for node in nodes(file) if isinstance(node, ast.Assign))
    (table,) = (node.value for node in assignments if ast.unparse(node.targets[0]) == "MEMBERS")
    return [(owner, name) for owner, names in ast.literal_eval(table).items() for name in names.split()]


def cases(read):
    return [(package, each) for package, adapter in PACKAGES.items() for each in read(ROOT / adapter / "_compat.py")]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize(
    ("package", "path"), cases(lambda file: re.findall(r'find\(\w+, "([\w.]+)"\)', file.read_text("utf-8")))
)
def test_trainer_has_the_name(package, path):
    assert resolve_name(f"{package}.{path}") is not None


@pytest.mark.parametrize(
    ("package", "member"), cases(members), ids=lambda each: each if isinstance(each, str) else each[1]
)
def test_trainer_has_the_member(package, member):
    if package == "composer":
        pytest.importorskip("composer.core")
    owner, name = resolve_name(f"{package}.{member[0]}"), member[1]
    # Attributes of instances show only in the source.
    sources = (inspect.getsource(each) for each in getattr(owner, "__mro__", [owner]) if package in repr(each))
    assert hasattr(owner, name) or any(re.search(rf"\b{name}\b", source) for source in sources), f"{owner} lacks {name}"


@pytest.mark.parametrize("adapter", ["lightning", "fabric"])
def test_private_methods_that_we_override_are_listed(adapter):
    listed = {name for _, name in members(ROOT / adapter / "_compat.py")}
    modules = [import_module(f"speed_strategy.{adapter}.{each.name}") for each in iter_modules([str(ROOT / adapter)])]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    overridden = set()
    for kind in classes:
        ours, theirs = (
            {name for base in kind.__mro__ if base.__module__.startswith(package) for name in vars(base)}
            for package in ("speed_strategy.", "lightning.")
        )
        overridden |= set(filter(is_private, ours & theirs)) - {"_abc_impl"}
    assert "_configure_launcher" in overridden and overridden <= listed


def test_no_other_module_reaches_for_a_trainers_private_name():
    """A subclass may use what it inherits, through `self` and `super()`, if that is listed."""
    tables = {adapter: members(ROOT / adapter / "_compat.py") for adapter in PACKAGES.values()}
    trainers = {name for table in tables.values() for _, name in table}
    torchs = {name for _, name in members(ROOT / "_compat.py")}
    everything = {file: list(nodes(file)) for file in ROOT.rglob("*.py")}
    ours = {
        getattr(node, "name", None) or getattr(node, "attr", None) or node.id
        for tree in everything.values()
        for node in tree
        if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.FunctionDef | ast.Name) or ast.unparse(getattr(node, "value", node)) == "self"
        if not isinstance(node, ast.Subscript | ast.Starred)
    }
    found = []
    for file, tree in everything.items():
        if file.name == "_compat.py" or file.relative_to(ROOT).parts[0] not in (*tables, "recipe", "cli"):
            continue
        for node in tree:
            if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in ("lightning", "composer"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                found += [(file.name, name) for name in names if is_private(name)]
            elif isinstance(node, ast.Attribute) and is_private(node.attr) and not node.attr.endswith("compat"):
                inherited = ast.unparse(node.value) in ("self", "super()", "self._backend")
                allowed = ours | torchs | trainers if inherited else (ours - trainers) | torchs
                found += (
                    []
                    if node.attr in allowed | {"_replace", "_asdict", "_fields"}
                    else [(file.name, ast.unparse(node))]
                )
    assert found == []
