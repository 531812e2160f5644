"""Install the package as users do. Each environment borrows this one's dependencies, so little is downloaded."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]

STEP_TWICE = """
import torch
from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.backend import describe_kernels
from speed_strategy.ops.native.source import Source

parameter = torch.ones(3)
parameter.grad = torch.ones(3)
optimizer = FusedAdamW([parameter], lr=0.25, weight_decay=0)
optimizer.step()
optimizer.step()
torch.testing.assert_close(parameter, torch.full((3,), 0.5))
assert "common/adamw.h" in Source.read("adamw", ()).headers
print(describe_kernels(torch.device("cpu")))
"""


class Environment:
    def __init__(self, folder: Path):
        venv.create(folder / "venv", with_pip=True)
        paths = sysconfig.get_paths("venv" if sys.version_info >= (3, 11) else None, vars={"base": folder / "venv"})
        self.scripts = Path(paths["scripts"])
        # Listing a folder doesn't run its own .pth files, so an editable install there stays out of sight.
        Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        self.elsewhere = folder / "elsewhere"
        self.elsewhere.mkdir()
        self.variables = os.environ | {"SPEED_REQUIRE_NATIVE": "1", "PYTHONPATH": ""}

    def run(self, program, *arguments, cwd=None, succeeds=True):
        result = subprocess.run(
            [self.scripts / program, *arguments],
            cwd=cwd or self.elsewhere,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        assert (result.returncode == 0) == succeeds, result.stdout
        return result.stdout

    def install(self, what, succeeds=True):
        return self.run("pip", "install", "--no-deps", "--ignore-installed", what, succeeds=succeeds)

    def check_quickstart(self, *overrides):
        self.run("speed", "run", "quickstart", "trainer.max_steps=2", *overrides)
        assert list(self.elsewhere.rglob("*.ckpt"))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, without what git ignores."""
    names = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    return tmp_path / "checkout"


def test_wheel_built_from_the_sdist_runs_the_quickstart(environment, checkout, tmp_path):
    environment.run("pip", "install", "build")
    environment.run("python", "-m", "build", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"speed_strategy/py.typed", "speed_strategy/recipe/builtin/quickstart.yaml"} <= set(archive.namelist())
    shutil.rmtree(checkout)

    environment.install(wheel)
    assert "native CPU" in environment.run("python", "-c", STEP_TWICE)
    environment.check_quickstart()


def test_git_url_runs_the_quickstart(environment, checkout):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *command], cwd=checkout, check=True, capture_output=True)
    environment.install(f"git+{checkout.as_uri()}")
    # There the checkout's copy of the package, which has no library, comes before the installed one.
    assert "native CPU" in environment.run("python", "-c", STEP_TWICE, cwd=checkout)
    environment.check_quickstart("trainer.devices=1")


def test_install_without_a_compiler_falls_back_with_one_warning(environment, checkout, tmp_path):
    files = set(checkout.rglob("*"))
    environment.variables["CC"] = environment.variables["CXX"] = str(tmp_path / "no-such-compiler")
    assert "no-such-compiler" in environment.install(checkout, succeeds=False)

    del environment.variables["SPEED_REQUIRE_NATIVE"]
    environment.install(checkout)
    assert set(checkout.rglob("*")) == files, "a build leaves nothing for the next to trip over"
    output = environment.run("python", "-W", "always", "-c", STEP_TWICE)
    assert output.count("FallbackWarning") == 1
    assert "plain torch (the CPU library wasn't built" in output
    environment.check_quickstart("trainer.devices=1")
