"""Runs the checks in another process, since a damaged library or driver can end or hang the one that loads it."""

import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from subprocess import DEVNULL, PIPE, Popen

from speed_strategy.doctor.checks import CHECKS, FAIL, Finding, reason

_SECONDS = 300
# Marks our lines in the child's output, to which libraries print too.
_MARK = "speed doctor: "
_END = "end"


def examine(names: Sequence[str] = tuple(CHECKS)) -> Iterator[Finding]:
    left = list(names)
    # The other process has to find the packages that this one does.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    while left:
        command, running = [sys.executable, "-m", __name__, *left], None
        with Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, errors="replace", env=environment) as child:
            timer = threading.Timer(_SECONDS, child.kill)
            timer.start()
            try:
                for line in (line.partition(_MARK)[2] for line in child.stdout or () if _MARK in line):
                    if isinstance(message := json.loads(line), list):
                        yield Finding(*message)
                    elif (running := message) != _END:
                        left.remove(running)
                status, hung = child.wait(), timer.finished.is_set()
            finally:
                timer.cancel()
                child.kill()
        detail = f"gave no answer in {_SECONDS} s" if hung else f"ended its process, with status {status}"
        if running is None:
            yield Finding(FAIL, "Python", f"starting the checks {detail}", f"run `python -m {__name__}` to see why")
            return
        if running != _END:
            yield Finding(FAIL, running, f"the check {detail}", CHECKS[running][1])


def _report(names: Sequence[str]) -> None:
    """A line for each check as it starts, and one for each finding."""

    def send(message: str | Finding) -> None:
        print(_MARK + json.dumps(message), flush=True)

    for name in names:
        check, fix = CHECKS[name]
        send(name)
        try:
            for finding in check():
                send(finding)
        except Exception as error:
            send(Finding(FAIL, name, f"the check fails with {reason(error)}", fix))
    send(_END)


if __name__ == "__main__":
    _report(sys.argv[1:])
