"""Rotary position embedding of queries and keys."""

import torch
from torch import Tensor

from speed_strategy.ops.checks import check_shape, check_tensors
from speed_strategy.ops.tensors import widened


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for x = query and x = key, as in transformers' `apply_rotary_pos_emb`.

    It is computed in fp32. Each result has its input's dtype and order in memory.

    Args:
        query, key: [batch, heads, sequence, width], with an even width. Their numbers of heads may differ.
        cos, sin: [batch or 1, sequence, width], or [sequence, width].
    """
    if key is None or cos is None or sin is None:
        raise TypeError("rotary needs tensors as key, cos and sin, but got None.")
    check_tensors("rotary", query=query, key=key, cos=cos, sin=sin)
    if query.dim() != 4 or key.dim() != 4 or query.shape[3] % 2:
        raise ValueError(
            "rotary needs query and key of shape [batch, heads, sequence, width] with an even width, "
            f"but got {list(query.shape)} and {list(key.shape)}."
        )
    batch, _, length, width = query.shape
    check_shape("rotary", "key", key, (batch, key.shape[1], length, width), "that of query but for the heads")
    check_shape("rotary", "sin", sin, cos.shape, "that of cos")
    if cos.dim() == 2:
        cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    if cos.shape != (1, length, width):
        check_shape("rotary", "cos", cos, (batch, length, width), "or that with a batch of 1 or none")
    return reference(query, cos, sin), reference(key, cos, sin)


def reference(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = widened(input)
    half = x.shape[-1] // 2
    turned = torch.cat([-x[..., half:], x[..., :half]], dim=-1)
    return (x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)).to(input.dtype)
