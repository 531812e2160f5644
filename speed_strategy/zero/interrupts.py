"""Delays Ctrl-C while the engine's code runs, where it would leave an update or a message half done."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_ENGINE = __name__.rpartition(".")[0] + "."
# Seconds.
_RETRY_AFTER, _LONGEST_WAIT = 0.002, 10.0


def run_users(closure: Callable[..., T], **options: Any) -> T:
    """Call user code from the engine. Ctrl-C is not delayed inside this call."""
    return closure(**options)


class Interrupts:
    """The SIGINT handler. It replaces only Python's default one, and never delays a second Ctrl-C."""

    def __init__(self) -> None:
        # A timer thread that raises a delayed interrupt again. Nothing waits for it, and `forget` cancels it.
        self._timer: threading.Timer | None = None
        # Whether the ranks will soon all-reduce `pending`, and so can all stop at the same point.
        self.will_be_agreed: Callable[[], bool] = lambda: False
        self._retrying = False
        self._handling: BaseException | None = None
        self._active = threading.current_thread() is threading.main_thread()
        if self._active and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        retry, self._retrying = self._retrying, False
        if retry and self._timer is None:
            return
        if not retry and self._timer is None:
            self._handling = sys.exc_info()[1]
        # An exception that was raised since the interrupt is ending the run, and must get as far as `forget`.
        busy = _in_engine(frame) or sys.exc_info()[1] is not self._handling
        waits = not retry and self.will_be_agreed()
        if (busy or waits) and self._active and (retry or self._timer is None):
            self._timer = threading.Timer(_LONGEST_WAIT if waits else _RETRY_AFTER, self._retry)
            self._timer.daemon = True
            self._timer.start()
            return
        self.forget()
        signal.default_int_handler(number, frame)

    @property
    def pending(self) -> bool:
        return self._timer is not None

    def forget(self) -> None:
        """Drop an interrupt that was delayed."""
        timer, self._timer, self._handling = self._timer, None, None
        if timer is not None:
            timer.cancel()

    def close(self) -> None:
        self._active, self.will_be_agreed = False, lambda: False
        if signal.getsignal(signal.SIGINT) is self and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pending:
            self.forget()
            raise KeyboardInterrupt

    def _retry(self) -> None:
        self._retrying = True
        _thread.interrupt_main()


def _in_engine(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not run_users.__code__:
        if frame.f_globals.get("__name__", "").startswith(_ENGINE):
            return True
        frame = frame.f_back
    return False
