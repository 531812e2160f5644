"""Settings that make a process with many short fits cheaper, and change nothing that a test sees."""

import atexit
import functools
import gc
import os


def let_threads_finish_their_turn():
    """Threads and processes started later inherit this.

    With more ranks than cores, gloo's I/O thread preempts the thread that woke it, and then spins on that thread's lock
    for the rest of its time slice. Under Linux's batch policy, a thread that wakes preempts no other.
    """
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def scan_entry_points_once():
    """Each Trainer and Fabric reads every installed package's metadata, which is a third of a small fit."""
    from lightning.fabric.utilities import registry

    registry.entry_points = functools.cache(registry.entry_points)
    for group in "lightning.pytorch.callbacks_factory", "lightning.fabric.callbacks_factory":
        registry.entry_points(group=group)


def freeze_imports():
    """A full collection then skips the objects that exist now. In a fork it would also copy all their pages."""
    gc.freeze()
    # Some extension modules report frozen objects as leaks.
    atexit.register(gc.unfreeze)
