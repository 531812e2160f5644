"""A script makes no call that ends its run, and a rank that exits takes its shards along."""

import atexit
import os
import sys
from collections.abc import Callable
from multiprocessing.util import Finalize


def at_exit(action: Callable[[bool], None]) -> Callable[[], None]:
    """Call `action` once as this process ends, with whether an exception is ending it. The result cancels that."""
    process = os.getpid()

    def run() -> None:
        cancel()
        if os.getpid() == process:
            action(sys.exc_info()[1] is not None or hasattr(sys, "last_value"))

    def cancel() -> None:
        atexit.unregister(run)
        finalizer.cancel()

    # A forked rank runs no atexit handlers. Elsewhere, this one comes before Lightning's, which ends NCCL.
    finalizer = Finalize(None, run, exitpriority=0)
    atexit.register(run)
    return cancel
