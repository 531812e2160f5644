"""Tells check.py of each test as pytest finds, starts and ends it: so a job that is cut off leaves what it had."""

import json
import os
import re
from importlib.util import find_spec

# What a machine may lack and still train. The recipes need omegaconf.
OPTIONAL = ("composer", "deepspeed", "jsonargparse", "matplotlib", "omegaconf", "peft", "tensorboard", "transformers")
# Without Composer, `import composer` finds the folder of its tests, which has none of its names.
_NOT_FOUND = re.compile(r"(?:No module named|cannot import name '\w+' from|AttributeError: module) '(\w+)")
# A test may start pytest itself.
_EVENTS = os.environ.pop("SPEED_CHECK_EVENTS")


def _write(test, outcome, **more):
    with open(_EVENTS, "a", encoding="utf-8") as file:
        file.write(json.dumps({"test": test, "outcome": outcome, **more}) + "\n")


def _is_missing(name):
    return (spec := find_spec(name)) is None or spec.origin is None


def _note(report):
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else f"expected to fail: {report.wasxfail}"
        _write(report.nodeid, "skipped", reason=reason.removeprefix("Skipped: "))
    elif report.failed:
        missing = [name for name in _NOT_FOUND.findall(report.longreprtext) if name in OPTIONAL and _is_missing(name)]
        if missing:
            _write(report.nodeid, "skipped", reason=f"{missing[0]} is not installed")
        else:
            _write(report.nodeid, "failed")


def pytest_collectreport(report):
    _note(report)


def pytest_collection_finish(session):
    for item in session.items:
        _write(item.nodeid, "not reached", file=str(item.path))


def pytest_runtest_logstart(nodeid):
    _write(nodeid, "cut off")


def pytest_runtest_logreport(report):
    if report.passed and report.when == "call":
        _write(report.nodeid, "passed")
    _note(report)
