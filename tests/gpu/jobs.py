"""Runs commands within a time limit, for check.py and benchmarks/gpu_step.py. It imports no torch, which may hang."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

# Jobs run here. In the clone's root, Python would import the clone's source in place of an installed wheel.
TESTS = Path(__file__).resolve().parents[1]
SIMULATED = "SIMULATED GPU: this run checks results, and says nothing of a GPU's speed."
NOT_REACHED, CUT_OFF = "not reached", "cut off"

_POLL_SECONDS = 0.1
now = time.monotonic


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """`status` is the exit status, or else CUT_OFF or NOT_REACHED."""

    status: int | str
    seconds: float = 0.0
    output: str = ""


class _Job:
    def __init__(self, command: Command) -> None:
        self.started = now()
        # Not a pipe, which a rank that outlives the job would hold open.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "SPEED_REQUIRE_NATIVE": "1"}
        self._process = psutil.Popen(
            command.arguments,
            cwd=TESTS,
            env={**os.environ, **variables, **command.variables},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )
        self._family = {self._process}

    def poll(self) -> int | None:
        # Ranks are noted while they can be found: once their parent has died, they are no one's children.
        with suppress(psutil.Error):
            self._family.update(self._process.children(recursive=True))
        return self._process.poll()

    def end(self, status: int | str) -> Ending:
        """Waits for nothing, since a process that is stuck in the driver may not even die."""
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        with self._output:
            self._output.seek(0)
            return Ending(status, now() - self.started, self._output.read().decode(errors="replace"))


class Limits:
    """The time that a whole run has, counted from now, and the time that one job has."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._deadline, self._each = now() + options.limit, options.job_limit

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--limit", type=float, default=520, help="seconds for the whole run (default: 520)")
        parser.add_argument("--job-limit", type=float, default=240, help="seconds for one job (default: 240)")

    def run(self, commands: Mapping[Any, Command], at_once: int = 1) -> Iterator[tuple[Any, Ending]]:
        """Start them in order, and yield each as it ends. Nothing that a job has started outlives it."""
        waiting, running = deque(commands), {}
        try:
            while running or (waiting and now() < self._deadline):
                while waiting and len(running) < at_once and now() < self._deadline:
                    name = waiting.popleft()
                    running[name] = _Job(commands[name])
                time.sleep(_POLL_SECONDS)
                for name, job in list(running.items()):
                    if (status := job.poll()) is not None or now() >= min(self._deadline, job.started + self._each):
                        yield name, running.pop(name).end(CUT_OFF if status is None else status)
        finally:
            for job in running.values():
                job.poll()
                job.end(CUT_OFF)
        yield from ((name, Ending(NOT_REACHED)) for name in waiting)

    def run_one(self, command: Command) -> Ending:
        return dict(self.run({"": command}))[""]


def exit_on_sigterm() -> None:
    """So that the jobs are ended too."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def examine_machine(limits: Limits, needs_gpu: bool = True) -> dict[str, Any]:
    """Print and return what the jobs will run on, or exit if they can't."""
    ending = limits.run_one(Command([sys.executable, "-m", "gpu.machine"]))
    if ending.status != 0 or (machine := find_json(ending.output, "torch")) is None:
        sys.exit(f"The package can't be loaded (status: {ending.status}):\n{ending.output[-3000:]}")
    if needs_gpu and not machine["gpus"]:
        sys.exit("torch finds no GPU. `speed doctor` says why, and tests/gpu/simulate.py runs this without one.")
    print(f"torch {machine['torch']} on {', '.join(machine['gpus']) or 'a CPU'}")
    print(f"speed_strategy from {machine['package']}, with {machine['cpu_kernels']} kernels")
    if stale := machine["unlike_the_clone"]:
        print(f"It was built from other source than this clone's: {len(stale)} files differ, such as {stale[0]}.")
    print(f"{SIMULATED}\n" * machine["simulated"], flush=True)
    return machine


def find_json(output: str, first_key: str) -> dict[str, Any] | None:
    """The object that a job has printed, among whatever else."""
    return next((json.loads(line) for line in output.splitlines() if line.startswith(f'{{"{first_key}"')), None)


def write_json(path: Path, results: Any) -> None:
    """A run that is killed meanwhile leaves the earlier results."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=1), encoding="utf-8")
    draft.replace(path)
