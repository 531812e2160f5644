"""A clock for the monitor that moves only when a test says so."""

import threading
import time
from types import SimpleNamespace

import torch

from speed_strategy.monitor import timeline


class StoppedClock:
    def __init__(self, monkeypatch=None):
        self.milliseconds = 0
        (monkeypatch.setattr if monkeypatch else setattr)(
            timeline, "time", SimpleNamespace(perf_counter=lambda: self.milliseconds / 1000)
        )

    def spend(self, milliseconds, result=None):
        self.milliseconds += milliseconds
        return result

    def costly(self, loss, forward, backward):
        loss = loss * 1
        if loss.requires_grad:
            loss.grad_fn.register_hook(lambda *_: self.spend(backward))
        return self.spend(forward, loss)

    def optimizer(self, model, milliseconds):
        clock = self

        class Slow(torch.optim.SGD):
            def step(self, closure=None):
                return clock.spend(milliseconds, super().step(closure))

        # Once one has been made, the base class runs step hooks too.
        torch.optim.SGD(model.parameters())
        return Slow(model.parameters(), lr=0.01)

    def slow_reduction(self, monitor, milliseconds):
        """A DDP hook whose result comes, from another thread, only once the monitor has seen DDP begin to wait."""

        def finish(future, gradients):
            deadline = time.monotonic() + 10
            while monitor._meter._phase is not timeline.Phase.COMMUNICATION and time.monotonic() < deadline:
                time.sleep(0.001)
            future.set_result(self.spend(milliseconds, gradients))

        def hook(_, bucket):
            future = torch.futures.Future()
            threading.Thread(target=finish, args=(future, bucket.buffer())).start()
            return future

        return hook


def phases(reading):
    metrics = reading.metrics()
    return {phase.value: round(metrics[f"{phase.value}_ms"], 6) for phase in timeline.Phase}
