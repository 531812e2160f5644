"""Runs a function on ranks that stay alive for the next test of the same file, which saves starting and warming them.

The ranks put back their environment, warning filters and random state, and each call gets an empty working folder.
A test that changes anything else for good, or that leaves the ranks out of step, needs `on_ranks` and its new ranks.
"""

import atexit
import multiprocessing
import os
import tempfile
import threading
import time
import traceback
import warnings
from unittest.mock import patch

import cloudpickle
import pytest
import torch

from support.forking import start_process
from support.ranks import describe, join_group, pickled

# In pytest's process: the ranks for each file, size and back end.
_pools = {}
# In a rank: what `once` has computed.
_computed = {}


def on_live_ranks(size, function, timeout=120, backend="gloo"):
    """Each rank's result. Fails if a rank raises, dies or hangs, and the next test then gets new ranks."""
    test = os.environ["PYTEST_CURRENT_TEST"]
    key = test.partition("::")[0], size, backend
    if any(other[0] != key[0] for other in _pools):
        _close_pools()
    pool, reusable = _pools.pop(key, None) or _Pool(size, backend), False
    try:
        outcomes = pool.run(test, function, timeout)
        reusable = all(goes_on for _, _, goes_on in outcomes)
    finally:
        if reusable:
            _pools[key] = pool
        else:
            pool.close()
    failures = [f"rank {index}: {value}" for index, (ok, value, _) in enumerate(outcomes) if not ok]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [value for _, value, _ in outcomes]


def once(compute, *depends_on):
    """On a live rank, computes an oracle once for all cases of a test that have the same `depends_on`."""
    key = os.environ["PYTEST_CURRENT_TEST"].partition("[")[0], compute.__code__, depends_on
    if key not in _computed:
        _computed[key] = compute()
    return _computed[key]


class _Pool:
    def __init__(self, size, backend):
        self.folder, self.processes, self.pipes = tempfile.TemporaryDirectory(), [], []
        for index in range(size):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self.processes.append(start_process(_serve, theirs, index, size, self.folder.name, backend))
            self.pipes.append(ours)

    def run(self, test, function, timeout):
        """For each rank: whether it succeeded, its result or what went wrong, and whether it can take another call."""
        request, deadline = (
            (test, tempfile.mkdtemp(dir=self.folder.name), pickled(function)),
            time.monotonic() + timeout,
        )
        for pipe in self.pipes:
            pipe.send(request)
        return [_outcome(process, pipe, deadline) for process, pipe in zip(self.processes, self.pipes, strict=True)]

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.folder.cleanup()


@atexit.register
def _close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _outcome(process, pipe, deadline):
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return cloudpickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        pass
    return False, describe(process), False


def _serve(pipe, index, size, folder, backend):
    join_group(index, size, folder, backend)
    ok = True
    # A rank that has failed ends, so that the others don't wait for it in a collective.
    while ok:
        test, folder, payload = pipe.recv()
        os.chdir(folder)
        try:
            with (
                patch.dict(os.environ, PYTEST_CURRENT_TEST=test),
                warnings.catch_warnings(),
                torch.random.fork_rng(devices=[]),
            ):
                value = cloudpickle.loads(payload)()
        except BaseException:
            ok, value = False, traceback.format_exc()
        engine_runs = any(thread.name.startswith("speed") for thread in threading.enumerate())
        pipe.send_bytes(cloudpickle.dumps((ok, value, ok and not engine_runs)))
