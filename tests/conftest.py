import os
import platform
import re
import sys

import pytest

pytest.register_assert_rewrite("support")
# Workers and ranks fill the cores already. A test of threads sets its own count.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from support.forking import forked_python  # noqa: E402
from support.pages import HAS_COMPOSER  # noqa: E402
from support.startup import freeze_imports, let_threads_finish_their_turn, scan_entry_points_once  # noqa: E402

collect_ignore = [] if HAS_COMPOSER else ["composer"]

# The bound is twice torch's largest error on the same draws, and torch draws and rounds otherwise on Arm.
_PAST_THE_BOUND_ON_ARM = (
    "test_activation.py::test_random_shapes_and_dtypes_are_as_accurate_as_torch[swiglu-cpu]",
    "test_norm.py::test_frozen_tensors_leave_the_other_gradients_right[",
    "test_norm.py::test_nan_and_infinity_spread_as_in_torch[cpu-rms]",
)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the tests that would skip for want of a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Spreads the whole suite over the cores. A part of it stays in one process, since each worker imports for 10 s."""
    option = config.option
    if config.pluginmanager.has_plugin("xdist") and option.numprocesses is None and not hasattr(config, "workerinput"):
        # The GPU tests need the GPUs to themselves.
        is_part = option.file_or_dir or "gpu" in option.markexpr
        option.numprocesses, option.maxprocesses, option.dist = 0 if is_part else "logical", 8, "worksteal"
    return (yield)


def pytest_configure():
    let_threads_finish_their_turn()


def pytest_collection_finish():
    if "lightning" in sys.modules:
        scan_entry_points_once()
    freeze_imports()


@pytest.fixture
def python():
    """Use it in place of `sys.executable`, unless a new interpreter is what the test is about."""
    with forked_python() as path:
        yield path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else ""
    if item.config.getoption("--require-gpu") and re.search(r"needs .*GPU", reason):
        report.outcome, report.longrepr = "failed", f"--require-gpu forbids this skip. {reason}"
    return report


def pytest_itemcollected(item):
    if platform.machine() in ("aarch64", "arm64") and any(name in item.nodeid for name in _PAST_THE_BOUND_ON_ARM):
        item.add_marker(pytest.mark.xfail(reason="up to 2.5 times the error of torch for Arm", raises=AssertionError))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_cuda = hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda"
        if on_cuda or any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")
