"""Trains single rows of an embedding or a head, with the parameters and results of peft's trainable tokens.

peft's own forward puts the rows into a copy of the matrix, which then needs a gradient of its full size, and it makes
all logits at once. With a large vocabulary each of those takes gigabytes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.func import functional_call

from speed_strategy.ops.core.autocast import operand
from speed_strategy.overrides import overriding
from speed_strategy.recipe.config.lora import ADAPTER

# Matrix products are quickest on multiples of this.
_ALIGNMENT = 8
_NEAR_ZERO = 0.01


def prepare_rows(model: nn.Module) -> None:
    for wrapper in (module for module in model.modules() if isinstance(module, TrainableTokensWrapper)):
        layer, base = wrapper.token_adapter, wrapper.token_adapter.base_layer
        # Some models ask their head for its sizes.
        vars(wrapper).update({name: getattr(base, name) for name in getattr(base, "__constants__", ())})
        layer.__class__ = _EmbeddingRows if isinstance(base, nn.Embedding) else _HeadRows
        layer.register_buffer("ids", torch.tensor(layer.token_indices[ADAPTER], device="cpu"), persistent=False)
        if isinstance(base, nn.Embedding):
            _start_off_zero(layer.trainable_tokens_delta[ADAPTER], base.weight)


@torch.no_grad()
def _start_off_zero(rows: Tensor, matrix: Tensor) -> None:
    """A zero row that starts a sequence stays zero in every block, and each norm then multiplies its gradient by
    hundreds, until that is infinite. Such a row starts as a draw from the others' distribution."""
    spread, mean = torch.std_mean(matrix[:: max(len(matrix) // 1024, 1)], dim=0)
    is_zero = rows.norm(dim=1, keepdim=True) < _NEAR_ZERO * spread.norm()
    rows.copy_(torch.where(is_zero, mean + spread * torch.randn_like(rows), rows))


class _EmbeddingRows(TrainableTokensLayer):
    ids: Tensor

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters:
            return self.base_layer(x)
        is_trained, place = (x.unsqueeze(-1) == self.ids.to(x.device)).max(dim=-1)
        # Its own forward may scale or normalise. It would give a turn's end that is also the padding no gradient.
        with overriding(self.base_layer, padding_idx=None):
            rows = functional_call(self.base_layer, {"weight": self.trainable_tokens_delta[ADAPTER]}, (place,))
        frozen = self.base_layer(x)
        return torch.where(is_trained.unsqueeze(-1), rows.to(frozen.dtype), frozen)


class _HeadRows(TrainableTokensLayer):
    """The trained rows' logits join the input as further features, and a frozen matrix passes them through.

    So the head is still called as one linear layer, whose loss can be fused.
    """

    ids: Tensor
    base_layer: nn.Linear

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters:
            return self.base_layer(x)
        ids, width = self.ids.to(x.device), x.shape[-1]
        logits = F.pad(F.linear(x, self.trainable_tokens_delta[ADAPTER]), (0, -len(ids) % _ALIGNMENT))
        weight = F.pad(operand(self.base_layer.weight), (0, logits.shape[-1]))
        passing = torch.eye(len(ids), logits.shape[-1], dtype=weight.dtype, device=weight.device)
        weight.index_copy_(0, ids, F.pad(passing, (width, 0)))
        features = torch.cat([x.to(logits.dtype), logits], dim=-1)
        return functional_call(self.base_layer, {"weight": weight}, (features,))
