"""Runs a function on real ranks. They fork from a server that has done the slow imports, so each test gets new ones."""

import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from support.forking import start_process


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def on_ranks(size, function, timeout=120, backend="gloo"):
    """Each rank's result. Fails if a rank raises, dies or hangs."""
    outcomes = outcomes_on_ranks(size, function, timeout, backend)
    failures = [f"rank {index}: {value}" for index, (ok, value) in enumerate(outcomes) if not ok]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [value for _, value in outcomes]


def outcomes_on_ranks(size, function, timeout=120, backend="gloo"):
    """For each rank, True and its result, or False and what went wrong."""
    payload = pickled(function)
    with tempfile.TemporaryDirectory() as folder:
        processes = [start_process(_main, payload, index, size, folder, backend) for index in range(size)]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                wait([process.sentinel], max(0, deadline - time.monotonic()))
            results = [Path(folder, str(index)) for index in range(size)]
            return [
                cloudpickle.loads(path.read_bytes()) if path.exists() else (False, describe(process))
                for path, process in zip(results, processes, strict=True)
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()


def pickled(function):
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith("test_") and name.startswith("tests."):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(function)


def describe(process):
    process.join(1)
    return "hung" if process.is_alive() else f"died with status {process.exitcode}"


def join_group(index, size, folder, backend):
    torch.set_num_threads(1)
    os.chdir(folder)
    if size > 1:
        # With LOCAL_RANK set and a group in place, Lightning starts neither processes nor a group of its own.
        os.environ.update(LOCAL_RANK=str(index), OMP_NUM_THREADS="1")
        # Composer reads these.
        os.environ.update(RANK=str(index), NODE_RANK="0", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        store = Path(folder, "store").as_uri()
        dist.init_process_group(backend, store, timedelta(seconds=60), world_size=size, rank=index)


def _main(payload, index, size, folder, backend):
    join_group(index, size, folder, backend)
    try:
        outcome = True, cloudpickle.loads(payload)()
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(index)).write_bytes(cloudpickle.dumps(outcome))
