"""Runs everything that needs a GPU, several jobs at a time, and ends within a limit: python tests/gpu/check.py

A job that is skipped, can't start or is cut off counts as failed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "--tb=short"]
# The sanitizer slows kernels many times over, so it gets only some of the tests.
SANITIZED = [
    *((tool, ["tests/gpu/test_kernels.py"]) for tool in ("memcheck", "racecheck", "synccheck")),
    ("memcheck", ["tests/ops", "-k", "misaligned or boundary or stays_inside or empty or strided"]),
]


def list_jobs(rehearsing):
    """Each job's name and command. Ranks start slowly, so the tests that have them are split."""
    collect = [*PYTEST, "--co", "--ignore=tests/composer", "--continue-on-collection-errors", "--tb=no", "-rE"]
    collected = subprocess.run(collect, cwd=ROOT, capture_output=True, text=True)
    lines = collected.stdout.splitlines()
    tests = [line.partition("[")[0] for line in lines if line.startswith("tests/") and "::" in line]
    unreadable = [line.split()[1] for line in lines if line.startswith("ERROR tests/")]
    if not tests:
        sys.exit(f"The tests can't be collected:\n{collected.stdout[-3000:]}{collected.stderr[-3000:]}")
    # Tests of recipes, for one, need packages that no GPU test does. The others become jobs, which fail and say why.
    tests += [path for path in unreadable if path.startswith(("tests/gpu", "tests/ops"))]
    if unreadable:
        print("Can't be imported:", *unreadable, flush=True)
    in_gpu = sorted({test for test in tests if test.startswith("tests/gpu/")})
    elsewhere = sorted({test.partition("::")[0] for test in tests if test not in in_gpu})
    targets = ["tests/composer/test_gpu.py", *in_gpu, *([] if rehearsing else elsewhere)]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "9", "--report-api-errors", "no", "--tool"]
    jobs = {
        f"compute-sanitizer {tool} {selection[0]}": [*sanitizer, tool, *PYTEST, *selection]
        for tool, selection in (() if rehearsing else SANITIZED)
    }
    return jobs | {target: [*PYTEST, target] for target in targets}


def run(name, command, log, deadline, rehearsing):
    """Whether the job passed, and a few words on it."""
    if shutil.which(command[0]) is None:
        return False, f"{command[0]} is not on the path"
    report = log.with_suffix(".xml")
    environment = os.environ | {"SPEED_REQUIRE_NATIVE": "1", "OMP_NUM_THREADS": "1"}
    if name.startswith("compute-sanitizer"):
        # Within one of the allocator's large blocks, no access is out of bounds.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with log.open("w") as output:
        process = psutil.Popen(
            [*command, f"--junit-xml={report}"], cwd=ROOT, env=environment, stdout=output, stderr=output
        )
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except psutil.TimeoutExpired:
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return False, "cut off"
    if not report.exists():
        return False, f"exit status {status}"
    counts = {
        key: int(ElementTree.parse(report).getroot()[0].attrib[key])
        for key in ("tests", "failures", "errors", "skipped")
    }
    summary = ", ".join(f"{count} {key}" for key, count in counts.items() if count)
    return status == 0 and (rehearsing or not counts["skipped"]), summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the trainers' tests with the CPU for a GPU")
    parser.add_argument("--limit", type=float, default=470, help="seconds")
    parser.add_argument("--jobs", type=int, default=max(1, psutil.cpu_count() * 3 // 4))
    parser.add_argument("--only", default="", help="run the jobs whose names hold this")
    parser.add_argument("--logs", type=Path, help="a folder for each job's output")
    options = parser.parse_args()
    started = time.monotonic()
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", SPEED_REHEARSE="1")
    has_gpu = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if not options.rehearse and subprocess.run(has_gpu).returncode:
        return "torch finds no GPU. `speed doctor` says why, and --rehearse runs without one."
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="speed-gpu-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    jobs = {name: command for name, command in list_jobs(options.rehearse).items() if options.only in name}

    def report(index, name):
        log, begun = logs / f"{index:02}.log", time.monotonic()
        log.with_suffix(".xml").unlink(missing_ok=True)
        passed, summary = run(name, jobs[name], log, started + options.limit, options.rehearse)
        detail = "" if passed or not log.exists() else f", in {log}:\n{log.read_text(errors='replace')[-800:]}"
        print(
            f"{'ok    ' if passed else 'FAILED'} {name}: {summary}, {time.monotonic() - begun:.0f} s{detail}",
            flush=True,
        )
        return passed

    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(report, range(len(jobs)), jobs))
    print(f"{sum(outcomes)} of {len(jobs)} jobs passed in {time.monotonic() - started:.0f} s.")
    return int(not outcomes or not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
