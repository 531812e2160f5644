"""Loss scaling under `amp_fp16`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from speed_strategy.overrides import overriding
from speed_strategy.runtime import grad_scaler
from speed_strategy.zero.engine import Engine


@contextmanager
def scaling_shards(scaler: GradScaler, optimizer: Optimizer, engine: Engine) -> Iterator[None]:
    """The scaler stays the same object, with the same name in checkpoints."""
    if getattr(optimizer, "_step_supports_amp_closure", False):
        # It steps with a scaler of Composer's own, which works on `.grad`.
        yield
        return
    stock = type(scaler)
    whole_at_scale: list[float] = []

    def unscale_(optimizer: Optimizer) -> None:
        if (sharded := engine.sharded(optimizer)) is None:
            stock.unscale_(scaler, optimizer)
        else:
            grad_scaler.unscale(scaler, sharded, engine.ranks.device)

    def step(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        with engine.around_closure():
            closure()
        if engine.shards(optimizer):
            return optimizer.step()
        whole_at_scale.append(scaler.get_scale())
        return stock.step(scaler, optimizer)

    def update(*args: Any, **kwargs: Any) -> None:
        stock.update(scaler, *args, **kwargs)
        if whole_at_scale:
            grad_scaler.report_skip(engine, optimizer, scaler, whole_at_scale.pop())

    # With this mark, Composer hands `step` the micro-batches as a closure, as it does in the other precisions.
    with (
        overriding(optimizer, _step_supports_amp_closure=True),
        overriding(scaler, unscale_=unscale_, step=step, update=update),
    ):
        yield
