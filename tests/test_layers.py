"""Imports point one way. They are read from the source, so those inside functions and for type checkers count too."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import speed_strategy

ROOT = Path(speed_strategy.__file__).parent
ADAPTERS = ("lightning", "fabric", "composer")
# A module imports only from its own part and from earlier lines.
LAYERS = """
    _compat _logging _standalone _transformers_compat overrides ranks registry sizes spawning
    config
    hosts ops
    fusion zero
    checkpoint data doctor memory sequence_parallel
    deepspeed_config monitor
    runtime
    composer fabric lightning_fabric
    lightning pytorch_lightning
    recipe
    cli
    __init__ __main__
"""
RECIPE_LAYERS = "__init__ _compat errors \n text \n config \n data \n model \n run \n backends \n train"

FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(ROOT.rglob("*.py"))
}


def imports_of(module):
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names)


IMPORTS = [(module, imported) for module in FILES for imported in imports_of(module)]
OWN_IMPORTS = [(module, imported) for module, imported in IMPORTS if imported.startswith("speed_strategy")]


def part(module, depth=1):
    return [*module.split("."), "__init__"][depth]


@pytest.mark.parametrize(
    ("package", "layers"), [("speed_strategy", LAYERS), ("speed_strategy.recipe", RECIPE_LAYERS)], ids=["all", "recipe"]
)
def test_imports_point_down_the_layers(package, layers):
    height = {name: index for index, line in enumerate(layers.splitlines()) for name in line.split()}
    depth = package.count(".") + 1
    inside = [pair for pair in OWN_IMPORTS if all(f"{module}.".startswith(f"{package}.") for module in pair)]
    parts = {pair: [part(module, depth) for module in pair] for pair in inside}
    assert set(height) == {part(module, depth) for module in FILES if f"{module}.".startswith(f"{package}.")}
    assert [pair for pair, (one, other) in parts.items() if one != other and height[one] <= height[other]] == []


def test_no_modules_import_each_other():
    sorter = graphlib.TopologicalSorter()
    for module, imported in OWN_IMPORTS:
        sorter.add(module, imported)
    assert set(sorter.static_order()) >= {"speed_strategy.zero.engine", "speed_strategy.lightning.strategy"}


def test_adapters_import_nothing_of_the_engine_and_recipes_only_its_interface():
    of_engine = [(part(module), imported) for module, imported in OWN_IMPORTS if part(imported) == "zero"]
    assert [pair for pair in of_engine if pair[0] in ADAPTERS] == []
    assert {imported for importer, imported in of_engine if importer in ("recipe", "cli")} == {"speed_strategy.zero"}


def test_adapters_import_only_the_runtimes_interface():
    of_runtime = {
        imported for module, imported in OWN_IMPORTS if part(module) in ADAPTERS and part(imported) == "runtime"
    }
    assert of_runtime == {"speed_strategy.runtime"}


def test_only_adapters_and_recipes_import_a_trainer():
    def importers(*packages):
        return {module for module, imported in IMPORTS if imported.partition(".")[0] in packages}

    assert {part(module) for module in importers("composer")} == {"composer", "recipe"}
    assert {module for module in importers("lightning") if part(module) != "recipe"} == {
        "speed_strategy.fabric._compat",
        "speed_strategy.lightning._compat",
    }


def test_no_folder_has_many_files():
    assert {folder: n for folder, n in Counter(file.parent for file in FILES.values()).items() if n > 21} == {}


def test_ops_and_fusion_work_with_a_lightning_that_the_adapter_cannot_use():
    script = """
import sys, speed_strategy
assert "torch" not in sys.modules
import lightning.pytorch as pl, pytest, torch
from speed_strategy import fuse, ops
del pl.loops._FitLoop
assert ops.rms_norm(torch.ones(2, 4), torch.ones(4)).allclose(torch.ones(2, 4))
assert pl.Trainer(strategy="ddp", accelerator="cpu", barebones=True)
with pytest.raises(ImportError, match=f"loops._FitLoop, which Lightning {pl.__version__} lacks"):
    pl.Trainer(strategy="speed", accelerator="cpu")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
