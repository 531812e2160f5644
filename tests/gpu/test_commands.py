"""How check.py and benchmarks/gpu_step.py skip, end and report. Their jobs here are stand-ins that need no GPU."""

import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import textwrap
import time
from argparse import Namespace

import psutil
import pytest
from gpu import check, jobs

MACHINE = {"torch": "2", "gpus": ["A card"], "package": "site", "cpu_kernels": "native", "unlike_the_clone": []}
# Starts a rank in a session of its own, as torchrun does, says so in the file `pids`, and never ends.
HANG = """
def hang(folder):
    import os, pathlib, subprocess, sys, time
    rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    pathlib.Path(folder, "draft").write_text(f"{os.getpid()} {rank.pid}")
    pathlib.Path(folder, "draft").rename(pathlib.Path(folder, "pids"))
    time.sleep(600)
"""


@pytest.fixture
def machine(monkeypatch):
    """A GPU, and a pytest that starts quickly."""
    facts = MACHINE | {"simulated": False}
    monkeypatch.setattr(jobs, "examine_machine", lambda *_, **__: facts)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    return facts


def pass_time_at_the_hang(monkeypatch, folder, seconds):
    """The clock stands still until a job hangs, and then jumps."""
    seen = []

    def now():
        # A turn late, so that the jump can't come between a look for the job's ranks and the cut.
        seen.append((folder / "pids").exists())
        return seconds if sum(seen) > 2 else 0.0

    monkeypatch.setattr(jobs, "now", now)


def assert_ended(folder):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    for _ in range(600):
        if not any(map(lives, pids)):
            return
        time.sleep(0.05)
    pytest.fail("a job or its rank is still running")


def run_check(folder, *options, **files):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    for name, text in files.items():
        head = f"import json, pathlib, pytest\npytestmark = pytest.mark.gpu\nHERE = pathlib.Path(__file__).parent{HANG}"
        (folder / f"{name}.py").write_text(head + textwrap.dedent(text))
    status = check.main([str(folder), "--jobs", "1", "--out", str(folder), *options])
    results = json.loads((folder / "check.json").read_text())
    return status, {name: job["outcome"] for name, job in results["jobs"].items()}, results


def test_skips_are_named_and_are_no_failures(machine, tmp_path, capsys):
    machine["simulated"] = True
    # The child finds DeepSpeed missing, whether or not it is installed.
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules['deepspeed'] = None")
    missing = "raise ModuleNotFoundError(\"No module named 'deepspeed'\")"
    status, outcomes, results = run_check(
        tmp_path,
        test_a=f"""
            def test_passes(): pass
            def test_four(): pytest.skip("needs 4 GPUs")
            def test_imports_late(): {missing}
        """,
        test_b=missing,
    )
    assert (status, list(outcomes.values())) == (0, ["passed", "skipped", "skipped", "skipped"])
    output = capsys.readouterr().out
    assert "Skipped (needs 4 GPUs):\n  test_a.py::test_four\n" in output
    assert "Skipped (deepspeed is not installed):\n  test_a.py::test_imports_late\n  test_b.py\n" in output
    assert results["simulated"] and output.endswith(f"{jobs.SIMULATED}\n")


def test_failures_are_not_taken_for_skips(machine, tmp_path, capsys):
    status, outcomes, results = run_check(
        tmp_path,
        test_a="""
            def test_misspelt(): import speed_stratgey
            @pytest.mark.parametrize("crashes", [False, True])
            def test_crashes(crashes):
                if crashes: __import__("os")._exit(0)
        """,
        test_b="1 / 0",
    )
    assert (status, list(outcomes.values())) == (1, ["failed"] * 3)
    assert "ZeroDivisionError" in (tmp_path / "check.log").read_text()
    assert not results["simulated"] and "SIMULATED" not in capsys.readouterr().out


@pytest.mark.parametrize(("seconds", "last"), [(300, "passed"), (539, "not reached")], ids=["job's limit", "run's"])
def test_a_hung_job_is_cut_off_with_its_ranks_and_leaves_what_it_had(
    machine, tmp_path, monkeypatch, capsys, seconds, last
):
    pass_time_at_the_hang(monkeypatch, tmp_path, seconds)
    status, outcomes, results = run_check(
        tmp_path,
        test_a="""
            def test_first(): pass
            @pytest.mark.parametrize("case", range(3))
            def test_second(case):
                so_far = json.loads((HERE / "check.json").read_text())["jobs"].values()
                assert [job["outcome"] for job in so_far] == ["passed", "not reached", "not reached"]
                if case == 1: hang(HERE)
            def test_third(): pass
        """,
    )
    assert (status, list(outcomes.values())) == (1, ["passed", "cut off", last])
    cases = results["jobs"]["test_a.py::test_second"]["tests"].values()
    assert [case["outcome"] for case in cases] == ["passed", "cut off", "not reached"]
    output = capsys.readouterr().out
    assert "Cut off:\n  test_a.py::test_second (at test_second[1])\n" in output
    assert ("Not reached:\n  test_a.py::test_third\n" in output) == (last == "not reached")
    assert_ended(tmp_path)


def test_the_kernels_come_first_and_then_each_file_in_turn(monkeypatch):
    tests = ["ops/test_a.py::x", "ops/test_a.py::y", "gpu/test_b.py::x[1]", "gpu/test_b.py::x[2]", "gpu/test_b.py::y"]
    tests += ["gpu/test_c.py::x", "gpu/test_kernels.py::x"]
    listed = check.list_jobs({"test": test, "file": str(jobs.TESTS / test.partition("::")[0])} for test in tests)
    assert list(listed)[:6] == [
        "gpu/test_kernels.py", "memcheck gpu/test_kernels.py",
        "gpu/test_b.py::x", "gpu/test_c.py::x", "ops/test_a.py", "gpu/test_b.py::y",
    ]  # fmt: skip
    monkeypatch.setenv("PATH", "")
    assert [job.obstacle(simulated=False) for job in listed.values()].count("compute-sanitizer is not installed") == 4


def test_a_job_imports_the_installed_package_and_not_the_clones(tmp_path, monkeypatch):
    (tmp_path / "speed_strategy").mkdir()
    (tmp_path / "speed_strategy/__init__.py").touch()
    monkeypatch.chdir(jobs.TESTS.parent)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # -S leaves out the hook of an editable install.
    command = jobs.Command([sys.executable, "-S", "-c", "import speed_strategy; print(speed_strategy.__file__)"])
    assert jobs.Limits(Namespace(limit=math.inf, job_limit=math.inf)).run_one(command).output.startswith(str(tmp_path))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_ends_the_jobs_too(tmp_path):
    job = [sys.executable, "-c", f"{HANG}hang({str(tmp_path)!r})"]
    script = f"""
from argparse import Namespace
from gpu import jobs
jobs.exit_on_sigterm()
jobs.Limits(Namespace(limit=600, job_limit=600)).run_one(jobs.Command({job}))
"""
    process = subprocess.Popen([sys.executable, "-c", script], cwd=jobs.TESTS)
    while not (tmp_path / "pids").exists() and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert_ended(tmp_path)


CONTENDER = """
import json, os, sys
options = json.loads(sys.argv[1])
folder = os.path.dirname(options["json"])
if options["contender"] == "fused":
    os.replace(options["json"], os.path.join(folder, "so-far.json"))
    hang(folder)
if options["contender"] == "compile":
    raise MemoryError("too large")
figures = {"first_step": 1, "peak": 2**30, "flops_per_token": 1, "peak_flops": None, "device": "A card"}
seconds = 0.5 if options["contender"] == "speed" else 1
print(json.dumps({"seconds": [seconds], "losses": [2], "profile": None} | figures))
"""


@pytest.fixture
def benchmark_with(machine, tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("gpu_step", jobs.TESTS.parent / "benchmarks/gpu_step.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.CONTENDER_SCRIPT, module.find_spec = tmp_path / "contender.py", lambda name: None
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    module.CONTENDER_SCRIPT.write_text(HANG + CONTENDER)

    def run(*contenders):
        options = ["--workloads", "tiny-llama", "--json", os.fspath(tmp_path / "steps.json")]
        return module.main([*options, "--contenders", *contenders])

    return run


def outcomes_in(path):
    return [result["outcome"] for result in json.loads(path.read_text())["workloads"]["tiny-llama"].values()]


def test_the_benchmark_skips_a_missing_peer(benchmark_with, tmp_path, capsys):
    assert benchmark_with("stock", "liger+fused", "speed", "deepspeed_stage_2_offload") == 0
    assert outcomes_in(tmp_path / "steps.json") == ["measured", "skipped", "measured", "skipped"]
    output = capsys.readouterr().out
    assert "| liger+fused | skipped: liger_kernel is not installed |" in output and "| speed | 128 | 2.00x |" in output
    assert "simulated" not in output.lower()


def test_the_benchmark_gives_no_speed_from_a_simulated_gpu(benchmark_with, machine, tmp_path, capsys):
    machine["simulated"] = True
    assert benchmark_with("stock", "compile", "speed") == 0
    results = json.loads((tmp_path / "steps.json").read_text())
    assert results["simulated"]
    assert results["workloads"]["tiny-llama"]["speed"] == {"outcome": "simulated", "loss": 2, "losses": [2]}
    output = capsys.readouterr().out
    assert "| speed | simulated, loss 2.0000 | | | | | |" in output and "tokens a second" not in output
    assert "| compile | skipped: needs a real GPU |" in output and output.endswith(f"{jobs.SIMULATED}\n")


def test_the_benchmark_writes_results_as_they_come_and_ends_in_time(benchmark_with, tmp_path, monkeypatch, capsys):
    pass_time_at_the_hang(monkeypatch, tmp_path, 539)
    assert benchmark_with("stock", "compile", "fused", "speed") == 1
    assert outcomes_in(tmp_path / "so-far.json") == ["measured", "failed", "not reached", "not reached"]
    assert outcomes_in(tmp_path / "steps.json") == ["measured", "failed", "cut off", "not reached"]
    output = capsys.readouterr().out
    assert "| compile | failed: MemoryError: too large |" in output and "| speed | not reached |" in output
    assert_ended(tmp_path)
