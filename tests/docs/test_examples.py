"""Runs the examples that a page marks, as a reader would: in order, in one folder. CONTRIBUTING.md has the marks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.pages import HAS_COMPOSER, PAGES, examples, needs_composer


def has_commands(name):
    return any(not file for file, *_ in examples(name))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [name for name in sorted(PAGES) if has_commands(name)])
def test_examples_run(name, tmp_path, python):
    path = os.pathsep.join([str(Path(python).parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    for file, overrides, language, text in examples(name):
        if file:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text, encoding="utf-8")
            continue
        if needs_composer(text) and not HAS_COMPOSER:
            continue
        if language == "python":
            (tmp_path / "example.py").write_text(text, encoding="utf-8")
            command = [python, "example.py"]
        else:
            lines = [re.sub(r"\s+# .*", "", line) for line in text.replace("\\\n", "").splitlines()]
            script = "\n".join(f"{line} {overrides}" if "speed run" in line else line for line in lines)
            command = ["bash", "-ec", script]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{text}\n{done.stdout[-1500:]}\n{done.stderr[-3000:]}"
