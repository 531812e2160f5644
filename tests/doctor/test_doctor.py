"""Things are broken by putting a broken copy first on the path."""

import functools
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from speed_strategy.cli.main import main
from speed_strategy.doctor import checks, examination
from speed_strategy.doctor.checks import FAIL, NOTE, OK
from speed_strategy.ops import backend
from speed_strategy.ops.core.verification import all_ops
from speed_strategy.ops.native.cpu import CpuKernel, library_path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a package's record, and nothing else of it."""
    for name in ("_library", "_native"):
        monkeypatch.setattr(backend, name, functools.cache(getattr(backend, name).__wrapped__))

    def install(name, version):
        text = metadata.distribution(name).read_text("METADATA") if name == "speed-strategy" else ""
        record = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(text or f"Name: {name}\nVersion: {version}\n", encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def library_of(content, install, folder):
    path = folder / "speed_strategy/ops/native/lib" / library_path().name
    install("speed-strategy", "0")
    if content is not None:
        path.parent.mkdir(parents=True)
        path.write_bytes(content)


def only(findings, subject):
    (finding,) = (finding for finding in findings if finding.subject == subject)
    return finding


def test_a_sound_installation_passes_with_every_op_checked(capsys, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(f"ok    {op.name:20} native CPU" in output for op in all_ops() if op.cpu)
    assert torch.__version__.partition("+")[0] in output and output.endswith("No problems found.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a loader that maps a file without checking its length")
def test_a_library_that_kills_its_process_is_a_finding_among_the_others(install, tmp_path, monkeypatch, capsys):
    library_of(library_path().read_bytes()[:5000], install, tmp_path)
    install("mosaicml", "0.32.1")
    (tmp_path / "composer.py").write_text("print('noise', end=''); import a_missing_module")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    output, errors = capsys.readouterr()
    assert output.endswith("Failed: mosaicml, gloo, ops on cpu.\n")
    for part in ("a_missing_module", "Fix: set GLOO_SOCKET_IFNAME", "ended its process", "Fix: reinstall speed"):
        assert part in output
    assert "Traceback" not in output + errors


def test_checks_that_give_no_answer_are_ended(monkeypatch):
    monkeypatch.setattr(examination, "_SECONDS", 0.05)
    (finding,) = examination.examine()
    assert finding.status == FAIL and "no answer" in finding.detail


def test_a_torch_that_does_not_import_is_explained(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    command = [sys.executable, "-m", "speed_strategy", "doctor"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "libcudnn.so.9" in result.stderr and "reinstall torch" in result.stderr


@pytest.mark.parametrize(("content", "cause"), [(None, "wasn't built"), (b"not a library", "doesn't load")])
def test_a_missing_or_damaged_cpu_library(install, tmp_path, content, cause):
    library_of(content, install, tmp_path)
    (finding,) = checks.on_cpu()
    assert finding.status == FAIL and cause in finding.detail and "C++17 compiler" in finding.fix


def test_kernels_that_do_nothing_are_all_caught(install, monkeypatch):
    monkeypatch.setattr(CpuKernel, "prepare", lambda *arguments, elements: lambda: None)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # Or an output could be the freed one of an earlier test.
    try:
        findings = list(checks.on_cpu())
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(findings) == len([op for op in all_ops() if op.cpu])
    assert [each for each in findings if each.status != FAIL or "wrong result" not in each.detail] == []
    assert all(each.fix for each in findings)


def test_a_dependency_of_this_platform_is_no_extra(monkeypatch):
    requirements = [f"numpy; sys_platform == '{sys.platform}'", "tqdm; extra == 'recipes'"]
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    assert [finding.subject for finding in checks.extras()] == ["tqdm"]


def test_versions_that_are_too_old(install):
    install("lightning", "2.0.1")
    install("transformers", "4.0")
    status, _, detail, fix = only(checks.versions(), "lightning")
    assert status == FAIL and detail == "2.0.1, but <2.7,>=2.6 is needed" and '"lightning<2.7,>=2.6"' in fix
    status, _, _, fix = only(checks.extras(), "transformers")
    assert status == NOTE and "speed-strategy[recipes]" in fix


@pytest.mark.parametrize(("has_gpu", "status"), [(True, FAIL), (False, NOTE)])
def test_cuda_bindings_of_another_major_version(install, monkeypatch, has_gpu, status):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    install("cuda-bindings", "13.0.1")
    (finding,) = checks.compiler()
    assert (finding.status, finding.fix) == (status, 'pip install "cuda-bindings==12.*"')


def test_cuda_bindings_that_are_missing_or_do_not_import(install, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [])
        assert "not installed" in only(checks.compiler(), "cuda-bindings").detail
    install("cuda-bindings", "13.0.1")
    monkeypatch.setitem(sys.modules, "speed_strategy.ops.native.driver", None)
    assert "--force-reinstall" in only(checks.compiler(), "cuda-bindings").fix


@pytest.mark.parametrize(
    ("built_for", "driver", "visible", "status", "words"),
    [
        (None, None, None, OK, "none"),
        (None, (12, 4), None, FAIL, "built for CUDA 12"),
        ("13.0", None, None, NOTE, "--gpus=all"),
        ("13.0", (12, 4), None, FAIL, "update the driver"),
        ("12.8", (12, 4), "", NOTE, "CUDA_VISIBLE_DEVICES"),
        ("12.8", (12, 4), None, FAIL, "nvidia-smi"),
    ],
)
def test_why_torch_finds_no_gpu(monkeypatch, built_for, driver, visible, status, words):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(checks, "_driver_version", lambda: driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    finding = only(checks.devices(), "GPU")
    assert finding.status == status and words in finding.detail + finding.fix


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs /dev/shm")
def test_the_small_shared_memory_of_a_container(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**26))
    (finding,) = checks.shared_memory()
    assert finding.status == NOTE and "64 MiB" in finding.detail and "--shm-size" in finding.fix
