"""Runs the tests that are marked gpu, several jobs at a time, and ends within a limit.

The exit status is 1 if a job fails, is cut off or isn't reached, or if none passes. A skip is named, and is no failure.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1]))
from gpu import jobs
from gpu.jobs import CUT_OFF, NOT_REACHED, TESTS, Command, Limits

PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-pno:cacheprovider", "-pgpu.check_plugin"]
SANITIZER = ["compute-sanitizer", "--error-exitcode", "9", "--report-api-errors", "no", "--tool"]
KERNELS = TESTS / "gpu/test_kernels.py"
# The sanitizer slows kernels many times over, so of the ops' tests it gets only these.
AT_THE_EDGES = "misaligned or boundary or stays_inside or empty or strided"


@dataclass(frozen=True)
class Job:
    selection: list[str]
    sanitizer: str | None = None

    def command(self, events):
        variables = {"OMP_NUM_THREADS": "1", "SPEED_CHECK_EVENTS": str(events)}
        if self.sanitizer is None:
            return Command([*PYTEST, *self.selection], variables)
        # Within one of the allocator's large blocks, no access is out of bounds.
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        return Command([*SANITIZER, self.sanitizer, *PYTEST, *self.selection], variables)

    def obstacle(self, simulated):
        if self.sanitizer and simulated:
            return "needs a real GPU"
        return f"{SANITIZER[0]} is not installed" if self.sanitizer and not shutil.which(SANITIZER[0]) else None


def read_events(path):
    """The latest word on each test. A job that was killed may have left half a line."""
    lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []
    return {event["test"]: event for event in map(json.loads, lines)}


def list_jobs(found):
    """The most valuable first: the kernels, which all else needs, and then a job from each file in turn."""
    by_file = defaultdict(dict)
    for event in found:
        file, (name, _, test) = Path(event["file"]), event["test"].partition("[")[0].partition("::")
        # Tests with ranks are slow, and may hang, so each function is a job. The ops' are quick, and share compiles.
        if file == KERNELS or file.is_relative_to(TESTS / "ops"):
            by_file[file][name] = Job([str(file)])
        else:
            by_file[file][f"{name}::{test}"] = Job([f"{file}::{test}"])
    first, last = by_file.pop(KERNELS, {}), {}
    for name in list(first):
        first[f"memcheck {name}"] = Job([str(KERNELS)], "memcheck")
        last |= {f"{tool} {name}": Job([str(KERNELS)], tool) for tool in ("racecheck", "synccheck")}
    if any(file.is_relative_to(TESTS / "ops") for file in by_file):
        last["memcheck tests/ops"] = Job([str(TESTS / "ops"), "-k", AT_THE_EDGES], "memcheck")
    files = sorted(by_file, key=lambda file: (file.parent != KERNELS.parent, file))
    in_turn = chain.from_iterable(zip_longest(*(by_file[file].items() for file in files)))
    return first | dict(filter(None, in_turn)) | last


def judge(ending, tests):
    if isinstance(ending.status, str):
        return ending.status
    outcomes = {event["outcome"] for event in tests.values()}
    # pytest's status 1 says that a test has failed, which the plugin may have put down to a missing package.
    if ending.status not in (0, 1) or not outcomes or outcomes - {"passed", "skipped"}:
        return "failed"
    return "failed" if ending.status and "skipped" not in outcomes else "passed" if "passed" in outcomes else "skipped"


class Report:
    """Prints each job's result, and has it in check.json and its output in check.log before the next."""

    def __init__(self, folder, machine, names):
        self._json, self._log = folder / "check.json", folder / "check.log"
        self._simulated, self._machine = machine["simulated"], machine
        self._jobs = {name: {"outcome": NOT_REACHED, "tests": {}} for name in names}
        self._write()
        self._log.write_text(f"{jobs.SIMULATED}\n" * self._simulated, encoding="utf-8")

    def _write(self):
        jobs.write_json(self._json, {"simulated": self._simulated, "machine": self._machine, "jobs": self._jobs})

    def add(self, name, outcome, tests, ending):
        tests = {test: {key: event[key] for key in event.keys() - {"test", "file"}} for test, event in tests.items()}
        self._jobs[name] = {"outcome": outcome, "status": ending.status, "seconds": ending.seconds, "tests": tests}
        self._write()
        with self._log.open("a", encoding="utf-8") as log:
            log.write(f"\n==== {name}: {outcome}\n{ending.output}")
        if outcome != NOT_REACHED:
            print(f"{outcome:8} {name}: {count(tests) or 'no test'}, {ending.seconds:.0f} s", flush=True)
        if outcome in ("failed", CUT_OFF):
            print(ending.output[-800:], flush=True)

    def conclude(self):
        """Name all that didn't pass, and return the exit status."""
        named = defaultdict(list)
        for name, job in self._jobs.items():
            for test, event in job["tests"].items():
                if event["outcome"] == "skipped":
                    named[f"Skipped ({event['reason']})"].append(test)
            if job["outcome"] not in ("passed", "skipped"):
                culprits = [test for test, event in job["tests"].items() if event["outcome"] in ("failed", CUT_OFF)]
                at = [test.rpartition("::")[2] for test in culprits if test != name]
                named[job["outcome"].capitalize()].append(name + f" (at {', '.join(at[:3])})" * bool(at))
        for heading in sorted(named, key=lambda heading: not heading.startswith("Skipped")):
            # A function's cases are named once. check.json has each.
            names = [name.partition("[")[0] if heading.startswith("Skipped") else name for name in named[heading]]
            print(f"\n{heading}:", *dict.fromkeys(names), sep="\n  ")
        print(f"\nJobs: {count(self._jobs) or 'none'}. The results are in {self._json}, and the output in {self._log}.")
        print(f"{jobs.SIMULATED}\n" * self._simulated, end="")
        outcomes = {job["outcome"] for job in self._jobs.values()}
        return int(outcomes - {"skipped"} != {"passed"})


def count(results):
    return ", ".join(f"{n} {outcome}" for outcome, n in Counter(each["outcome"] for each in results.values()).items())


def check(options, limits, scratch):
    machine = jobs.examine_machine(limits)
    paths = [str(path.resolve()) for path in options.paths]
    collection = limits.run_one(Job(["--co", "--continue-on-collection-errors", *paths]).command(scratch / "found"))
    found = read_events(scratch / "found")
    every_job = list_jobs(event for event in found.values() if "file" in event)
    chosen = {name: job for name, job in every_job.items() if any(text in name for text in options.only)}
    report = Report(options.out or Path(tempfile.mkdtemp(prefix="speed-gpu-")), machine, chosen)
    # Files that can't be imported may hold tests for the GPU.
    unread = {name: event for name, event in found.items() if "file" not in event}
    if unread or collection.status != 0:
        report.add("collection", judge(collection, unread), unread, collection)
    commands, events = {}, {name: scratch / str(index) for index, name in enumerate(chosen)}
    for name, job in chosen.items():
        if reason := job.obstacle(machine["simulated"]):
            report.add(name, "skipped", {name: {"outcome": "skipped", "reason": reason}}, jobs.Ending(0))
        else:
            commands[name] = job.command(events[name])
    for name, ending in limits.run(commands, options.jobs):
        tests = read_events(events[name])
        report.add(name, judge(ending, tests), tests, ending)
    return report.conclude()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[TESTS], help="where to look for tests (default: all)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the jobs whose names hold one")
    parser.add_argument("--jobs", type=int, default=max(1, psutil.cpu_count() * 3 // 4), help="how many run at once")
    parser.add_argument("--out", type=Path, help="a folder for check.json and check.log")
    Limits.add_options(parser)
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        return check(options, Limits(options), Path(scratch))


if __name__ == "__main__":
    jobs.exit_on_sigterm()
    sys.exit(main())
