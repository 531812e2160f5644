"""Work on several processes or ranks, where the failure of one is an error for all and never a hang."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Advance = Callable[[int], object]
Task = Callable[[Advance], Any]
T = TypeVar("T")

_RESUMES = "Finished shards are kept: run the analysis again to resume."
# Forking lets a metric be a lambda, and shares the dataset. Elsewhere it is unsafe or absent.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_SECONDS_BETWEEN_REPORTS = 0.1


class DeadWorkerError(RuntimeError):
    """A process or a rank ended without saying why."""


def run_in_processes(tasks: Sequence[Task], advance: Advance) -> list[Any]:
    """Run each task in a process of its own. Returns their results, or raises what the first to fail raised."""
    context: Any = multiprocessing.get_context(START_METHOD)
    threads = max(1, torch.get_num_threads() // len(tasks)) if START_METHOD == "spawn" else 1
    running = {}
    processes = []
    results = {}
    try:
        for task in tasks:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(task, sender, threads))
            process.start()
            sender.close()
            processes.append(process)
            running[receiver] = process
        while running:
            # A pipe stays open after a death if the metric has started processes of its own.
            ready = wait(list(running), timeout=1)
            for receiver, process in list(running.items()):
                if receiver in ready or not process.is_alive():
                    message = _receive(receiver, process, processes.index(process))
                    if isinstance(message, list):
                        (results[running.pop(receiver)],) = message
                    else:
                        advance(message)
    finally:
        for process in processes:
            if process not in running.values():
                process.join(5)
            process.kill()
            process.join()
    return [results[process] for process in processes]


def on_all_ranks(step: Callable[[], T], group: Any) -> list[T]:
    """Every rank's result, once all have one."""
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    failure = None
    try:
        outcome: tuple[str | None, T | None] = None, step()
    except Exception as error:
        failure, outcome = error, (f"{type(error).__name__}: {error}", None)
    try:
        dist.all_gather_object(outcomes, outcome, group)
    except RuntimeError as error:
        raise failure or DeadWorkerError(f"Another rank died or timed out in the analysis. {_RESUMES}") from error
    if failure:
        raise failure
    for rank, (message, _) in enumerate(outcomes):
        if message:
            raise RuntimeError(f"The analysis failed on rank {rank} with {message}")
    return [result for _, result in outcomes]


def _receive(receiver: Any, process: Any, number: int) -> int | list[Any]:
    """A count of samples, or at the end a list that holds the result."""
    try:
        if not receiver.poll():
            raise EOFError
        message = receiver.recv()
    except (EOFError, OSError):
        process.join(5)
        raise DeadWorkerError(f"Analysis process {number} {_death(process.exitcode)}. {_RESUMES}") from None
    if isinstance(message, tuple):
        error, trace = message
        raise error from RuntimeError(f"in analysis process {number}:\n{trace}")
    return message


def _death(status: int | None) -> str:
    if status is None or status >= 0:
        return f"died with exit status {status}"
    return f"was killed by signal {-status}" + (", which often means that memory ran out" if status == -9 else "")


def _work(task: Task, sender: Any, threads: int) -> None:
    # OpenMP's threads don't survive a fork, and waiting for them hangs.
    torch.set_num_threads(threads)
    # Ctrl-C reaches all processes. The parent ends the others.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    unreported, reported_at = 0, time.monotonic()

    def advance(samples: int) -> None:
        nonlocal unreported, reported_at
        unreported += samples
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            sender.send(unreported)
            unreported, reported_at = 0, time.monotonic()

    try:
        result = task(advance)
    except Exception as error:
        sender.send((_sendable(error), traceback.format_exc()))
    else:
        sender.send(unreported)
        sender.send([result])


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
