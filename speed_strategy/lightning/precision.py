"""Lightning's precision plugins, with clipping and loss scaling handed to the engine.

The classes keep Lightning's names because a checkpoint stores the loss scale under its plugin's name.
"""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import precision as stock
from lightning.pytorch.utilities import GradClipAlgorithmType

from speed_strategy.runtime import grad_scaler
from speed_strategy.zero.engine import Engine


class Precision(stock.Precision):
    engine: Engine | None = None

    def clip_gradients(
        self,
        optimizer: Any,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val <= 0:
            return
        sharded = self.engine.sharded(getattr(optimizer, "_optimizer", optimizer)) if self.engine else None
        if sharded is None:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            sharded.clip_by_value(clip_val)
        else:
            sharded.clip_by_norm(clip_val)


class HalfPrecision(Precision, stock.HalfPrecision):
    pass


class DoublePrecision(Precision, stock.DoublePrecision):
    pass


class MixedPrecision(Precision, stock.MixedPrecision):
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: pl.LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.scaler is None or self.engine is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        result = closure()
        if result is None and model.automatic_optimization:
            self._after_closure(model, optimizer)
            return None
        sharded = self.engine.sharded(optimizer)
        if sharded is None:
            return self._step_replicated(optimizer, model, result, **kwargs)
        grad_scaler.unscale(self.scaler, sharded, self.engine.ranks.device)
        self._after_closure(model, optimizer)
        output = optimizer.step(**kwargs)
        self.scaler.update()
        return output

    def _step_replicated(self, optimizer: Any, model: pl.LightningModule, result: Any, **kwargs: Any) -> Any:
        assert self.scaler is not None and self.engine is not None
        scale = self.scaler.get_scale()
        output = super().optimizer_step(optimizer, model, lambda: result, **kwargs)
        grad_scaler.report_skip(self.engine, optimizer, self.scaler, scale)
        return output


_OURS: dict[type, type[Precision]] = {
    stock.Precision: Precision,
    stock.HalfPrecision: HalfPrecision,
    stock.DoublePrecision: DoublePrecision,
    stock.MixedPrecision: MixedPrecision,
}


def adapt(plugin: stock.Precision) -> stock.Precision:
    """Our twin of a stock plugin. Any other plugin stays: it works on `.grad`, which is right but slower."""
    ours = _OURS.get(type(plugin))
    if ours is None:
        return plugin
    twin = ours.__new__(ours)
    vars(twin).update(vars(plugin))
    return twin


def autocast_dtype(plugin: stock.Precision) -> torch.dtype | None:
    if not isinstance(plugin, stock.MixedPrecision):
        return None
    return torch.bfloat16 if plugin.precision == "bf16-mixed" else torch.float16
