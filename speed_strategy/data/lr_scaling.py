"""Scales the learning rate for the update alone, so that schedulers and checkpoints never see the scaled one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer


class LearningRateScaling:
    def __init__(self, optimizers: Iterable[Optimizer], scale: Callable[[], float]) -> None:
        self._scale = scale
        self._unscaled: list[tuple[dict[str, Any], Any]] = []
        self._handles = [
            handle
            for optimizer in optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._restore),
            )
        ]

    def remove(self) -> None:
        self._restore()
        for handle in self._handles:
            handle.remove()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._apply(optimizer)
            return None

        # The closure runs the user's training step, which may read or set the rate.
        def then_scale(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._restore()
            loss = closure(*closure_args, **closure_kwargs)
            self._apply(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": then_scale}
        return (args[0], then_scale, *args[2:]), kwargs

    def _apply(self, optimizer: Optimizer) -> None:
        # A subclass's step may call its parent's, and both run the hooks.
        self._restore()
        # Adafactor can find its own rate, and then has None here.
        self._unscaled = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        for group, lr in self._unscaled:
            group["lr"] = lr * self._scale()

    def _restore(self, *_: Any) -> None:
        for group, lr in self._unscaled:
            group["lr"] = lr
        self._unscaled = []
