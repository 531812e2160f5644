"""Runs the checks in another process, since a damaged library or driver can end or hang the one that loads it."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from speed_strategy.doctor import cuda, host, kernels, packages
from speed_strategy.doctor.finding import FAIL, Finding, reason

_REINSTALL = "reinstall speed-strategy with pip's --no-cache-dir"
_DRIVER = "see what `nvidia-smi` says"
# Each with what to do if it doesn't even end.
CHECKS: dict[str, tuple[Callable[[], Iterator[Finding]], str]] = {
    "versions": (packages.versions, "run `pip check`"),
    "extras": (packages.extras, "run `pip check`"),
    "CPU": (host.processor, "reinstall torch"),
    "shared memory": (host.shared_memory, "check the mount"),
    "collectives": (host.collectives, "set GLOO_SOCKET_IFNAME to a network interface of this host"),
    "GPU": (cuda.devices, _DRIVER),
    "CUDA compiler": (cuda.compiler, "reinstall cuda-bindings and torch"),
    "ops on cpu": (kernels.on_cpu, _REINSTALL),
    "ops on cuda": (kernels.on_gpus, _DRIVER),
}
_SECONDS = 300
# Libraries print too.
_MARK = "speed doctor: "


def examine(names: Sequence[str] = tuple(CHECKS)) -> Iterator[Finding]:
    left = list(names)
    while left:
        command = [sys.executable, "-m", __name__, *left]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, text=True, errors="replace", **pipes) as child:  # type: ignore[call-overload]
            timer = threading.Timer(_SECONDS, child.kill)
            timer.start()
            try:
                for line in (line.partition(_MARK)[2] for line in child.stdout if _MARK in line):
                    if fields := json.loads(line):
                        yield Finding(*fields)
                    else:
                        left.pop(0)
                status, hung = child.wait(), timer.finished.is_set()
            finally:
                timer.cancel()
                child.kill()
        if left:
            name = left.pop(0)
            detail = f"gave no answer in {_SECONDS} s" if hung else f"ended its process, with status {status}"
            yield Finding(FAIL, name, f"the check {detail}", CHECKS[name][1])


def _report(names: Sequence[str]) -> None:
    """A line for each finding, and an empty one at the end of each check."""

    def send(fields: Sequence[str]) -> None:
        print(_MARK + json.dumps(fields), flush=True)

    for name in names:
        check, fix = CHECKS[name]
        try:
            for finding in check():
                send(finding)
        except Exception as error:
            send(Finding(FAIL, name, f"the check fails with {reason(error)}", fix))
        send(())


if __name__ == "__main__":
    _report(sys.argv[1:])
