"""What the `speed` command imports, and how it reports an import that fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from speed_strategy.cli.main import METRICS, main
from speed_strategy.data.metrics import BUILT_IN

COMMANDS = ["run", "preview", "generate", "recipes", "estimate", "analyze", "export", "import-deepspeed", "doctor"]
HEAVY = {"torch", "lightning", "transformers", "composer", "numpy", "matplotlib"}


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--help", 0),
        *((f"{command} --help", 0) for command in COMMANDS),
        ("recipes", 0),
        ("recipes lora", 0),
        ("recipes lorra", 2),
        ("rnu", 2),
        ("run quikstart", 2),
        ("estimate quickstart --rnaks 2", 2),
        ("export a b --dtype fp8", 2),
        ("analyze a --metric seqln --out b", 2),
    ],
)
def test_help_and_mistyped_arguments_import_nothing_heavy(line, status):
    command = [sys.executable, "-X", "importtime", "-m", "speed_strategy", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert result.returncode == status
    assert "speed_strategy.cli.main" in imported
    assert not imported & HEAVY


def test_parser_knows_every_built_in_metric():
    assert set(METRICS) == {*BUILT_IN, "loss"}


def test_missing_dependency_is_named_without_a_traceback(tmp_path):
    (tmp_path / "torch.py").write_text("import a_library_that_torch_needs")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "speed_strategy", "run", "quickstart"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "reinstall a_library_that_torch_needs" in result.stderr and "Traceback" not in result.stderr


def test_failed_import_in_the_users_module_keeps_its_traceback(speed_run, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken_net.py").write_text("import a_library_that_the_user_needs")
    Path("own.yaml").write_text("module: {class_path: broken_net.Net}\ntrainer: {max_steps: 1, devices: 1}")
    with pytest.raises(ModuleNotFoundError, match="a_library_that_the_user_needs"):
        main(["run", "own.yaml"])
