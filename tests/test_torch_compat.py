"""speed_strategy/_compat.py holds torch's private names.

It is read here rather than imported, so that each name that an upgrade of torch removes fails a test of its own.
"""

import ast
import inspect
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

COMPAT = Path(find_spec("speed_strategy._compat").origin)
TREE = ast.parse(COMPAT.read_text())


def table(name):
    (value,) = (node.value for node in TREE.body if isinstance(node, ast.Assign) and node.targets[0].id == name)
    return ast.literal_eval(value)


def private_parts(name):
    return [part for part in name.split(".") if part.startswith("_") and not part.endswith("__")]


def private_names(tree):
    """The dotted names that start at torch and have a private part, from imports, attributes, getattr and hasattr."""
    imported, names = {}, set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            names.add(name := f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
            bound = alias.asname or alias.name.partition(".")[0]
            imported[bound] = bound if isinstance(node, ast.Import) and not alias.asname else name

    def dotted(node):
        match node:
            case ast.Name(name):
                return imported.get(name, "")
            case ast.Attribute(owner, name):
                return f"{dotted(owner)}.{name}"
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]):
                return f"{dotted(owner)}.{name}"
        return ""

    names.update(map(dotted, ast.walk(tree)))
    return {name for name in names if name.startswith("torch.") and private_parts(name)}


MEMBERS = [(owner, member) for owner, members in table("MEMBERS").items() for member in members.split()]
NAMES = sorted(private_names(TREE) | {f"torch.{name}" for name in table("ON_DEMAND").values()})
ONLY_WITH_CUDA = set(re.findall(r'getattr\(torch\._C, "(\w+)", None\)', COMPAT.read_text()))


@pytest.mark.parametrize("name", NAMES)
def test_torch_has_the_name(name):
    if name.removeprefix("torch._C.") in ONLY_WITH_CUDA and not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")
    if "mkldnn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("needs a build of torch with oneDNN")
    assert resolve_name(name) is not None


@pytest.mark.parametrize(("owner", "member"), MEMBERS)
def test_torch_has_the_member(owner, member):
    owner = resolve_name(f"torch.{owner}")
    # Attributes of instances, and marks that torch looks for, show only in the source.
    assert hasattr(owner, member) or re.search(rf"\b{member}\b", inspect.getsource(owner))


def test_package_finds_all_that_it_needs_of_dynamo():
    assert resolve_name("speed_strategy._compat.missing_from_dynamo")() == []


def test_no_other_module_uses_a_private_name():
    listed = {member for _, member in MEMBERS}
    found = [
        f"{file.relative_to(COMPAT.parent)}: {name}"
        for file in COMPAT.parent.rglob("*.py")
        if file != COMPAT
        for name in private_names(ast.parse(file.read_text("utf-8")))
        if not listed.issuperset(private_parts(name))
    ]
    assert not found, "Take these from speed_strategy._compat:\n" + "\n".join(sorted(found))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils._pytree import tree_map as each", "torch.utils._pytree.tree_map"),
        ("import torch.distributed as dist; dist._hidden()", "torch.distributed._hidden"),
        ("from torch import nn; getattr(nn.modules, '_hidden', None)", "torch.nn.modules._hidden"),
    ],
)
def test_scan_sees_each_way_of_reaching_a_name(source, name):
    assert private_names(ast.parse(source)) == {name}


def test_innermost_saved_tensors_hooks_are_known():
    from speed_strategy._compat import top_saved_tensors_hooks

    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        with torch.autograd.graph.saved_tensors_hooks(min, max):
            assert top_saved_tensors_hooks(False) == (min, max)
        assert top_saved_tensors_hooks(False) == (abs, repr)
    assert top_saved_tensors_hooks(False) is None


def test_importing_it_imports_no_more_of_torch():
    code = "import sys, torch; had = {*sys.modules}; import speed_strategy._compat; print(*sys.modules.keys() - had)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in added if name.startswith("torch")] == []
