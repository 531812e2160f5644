"""Lightning's precision plugins, with clipping and loss scaling handed to the runtime.

The classes keep Lightning's names because a checkpoint stores the loss scale under its plugin's name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from speed_strategy.runtime import Runtime

from ._compat import bare_optimizer, pl


class Precision(pl.plugins.Precision):
    # Set during a run.
    runtime: Runtime | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The runtime would take along the strategy, and with it the model."""
        return vars(self) | {"runtime": None}

    def clip_gradients(
        self,
        optimizer: Any,
        clip_val: float = 0.0,
        gradient_clip_algorithm: Any = pl.utilities.GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val <= 0:
            return
        sharded = self.runtime.sharded(bare_optimizer(optimizer)) if self.runtime else None
        if sharded is None:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm == pl.utilities.GradClipAlgorithmType.VALUE:
            sharded.clip_by_value(clip_val)
        else:
            sharded.clip_by_norm(clip_val)


class HalfPrecision(Precision, pl.plugins.HalfPrecision):
    pass


class DoublePrecision(Precision, pl.plugins.DoublePrecision):
    pass


class MixedPrecision(Precision, pl.plugins.MixedPrecision):
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: pl.LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.scaler is None or self.runtime is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        result = closure()
        if result is None and model.automatic_optimization:
            self._after_closure(model, optimizer)
            return None

        def step() -> Any:
            self._after_closure(model, optimizer)
            return optimizer.step(**kwargs)

        stock_step = partial(super().optimizer_step, optimizer, model, lambda: result, **kwargs)
        return self.runtime.scaled_step(optimizer, self.scaler, step, stock_step)


_OURS: dict[type, type[Precision]] = {
    pl.plugins.Precision: Precision,
    pl.plugins.HalfPrecision: HalfPrecision,
    pl.plugins.DoublePrecision: DoublePrecision,
    pl.plugins.MixedPrecision: MixedPrecision,
}


def adapt(plugin: pl.plugins.Precision) -> pl.plugins.Precision:
    """Our subclass of a stock plugin. Any other plugin stays: it works on `.grad`, which is right but slower."""
    ours = _OURS.get(type(plugin))
    if ours is None:
        return plugin
    adapted = ours.__new__(ours)
    vars(adapted).update(vars(plugin))
    return adapted
