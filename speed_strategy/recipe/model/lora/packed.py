"""Adapters on quantised layers, where peft's own forward would fail, or keep an unpacked weight for backward."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from speed_strategy.ops.core.autocast import operand
from speed_strategy.overrides import override
from speed_strategy.recipe.config.lora import ADAPTER
from speed_strategy.recipe.model.quantization.layers import QuantizedLayer, drop_placeholders


def prepare_packed(model: nn.Module) -> None:
    drop_placeholders(model)
    for adapter in (module for module in model.modules() if isinstance(module, LoraLayer)):
        if not isinstance(layer := adapter.get_base_layer(), QuantizedLayer):
            continue
        if isinstance(adapter, ParamWrapper) and adapter.parameter_name in layer.packed:
            adapter.__class__ = _ExpertsAdapter
        for dora in adapter.lora_magnitude_vector.values():
            override(dora, forward=partial(checkpoint, dora.forward, use_reentrant=False))


class _ExpertsAdapter(ParamWrapper):
    """Adds its update to the stack as that is unpacked."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer: Any = self.get_base_layer()
        with nullcontext() if self.disable_adapters else layer.updating(self.parameter_name, self._update):
            return self.base_layer(x, *args, **kwargs)

    def _update(self, stack: Tensor) -> Tensor:
        down, up = (operand(factor[ADAPTER].get_parameter("weight")) for factor in (self.lora_A, self.lora_B))
        down, up = down.unflatten(0, (len(stack), -1)), up.unflatten(1, (-1, len(stack))).permute(2, 0, 1)
        factors = (down.mT, up.mT) if getattr(self.get_base_layer(), "is_transposed", False) else (up, down)
        return stack.detach().baddbmm_(*factors, alpha=self.scaling[ADAPTER])
