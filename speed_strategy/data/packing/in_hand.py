"""The packed rows that a step is training on, and the two functions of torch that have to know of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy._compat import FakeTensor, cross_entropy_loss
from speed_strategy.data.packing.layout import IGNORED_LABEL, Layout, Targets
from speed_strategy.ops.products.attention import attention
from speed_strategy.ops.products.documents import Documents, sent

ATTENTION, CROSS_ENTROPY = "scaled_dot_product_attention", "cross_entropy"


class Rows:
    """A `Layout` on the device. A step may give its model the rows without their last tokens, which predict nothing."""

    def __init__(self, layout: Layout, targets: Targets, has_positions: bool, device: torch.device) -> None:
        self.targets, self.has_positions = targets, has_positions
        segments = torch.from_numpy(layout.segments)
        self.whole, self.cut = Documents(segments, device), Documents(segments[:, :-1], device)
        self.positions = sent(torch.from_numpy(layout.positions), device)
        self.is_real = self.whole.numbers >= 0
        self.is_target = self.positions > 0 if targets.shifted else self.is_real
        self.has_hidden_targets = False

    def documents(self, count: int, length: int) -> Documents | None:
        """For an input of `count` rows of `length` tokens. None if that is something else than these rows."""
        rows, width = self.positions.shape
        is_as_long = width - 1 <= length <= width
        if count == rows and is_as_long:
            return self.whole if length == width else self.cut
        # The probe's rows are too few and too full to show that a step splits or trims its batch.
        if torch.is_grad_enabled() and (is_as_long or (count <= rows and length < width)):
            raise ValueError(
                f"Packing has made {rows} rows of {width} tokens, but the step gives its model {count} of {length}, in "
                "which it can't tell where the samples lie. Pass the whole rows, all at once, or use TokenBudget."
            )
        return None


class _InHand:
    """Not for one thread alone, since a GPU's backward pass recomputes blocks on another."""

    rows: Rows | None = None


in_hand = _InHand()


def documents_of(tokens: Tensor) -> Documents | None:
    """For `ops.attention`: where the samples lie in `tokens`, [rows, length, ...]. None unless they are packed."""
    return None if in_hand.rows is None else in_hand.rows.documents(tokens.shape[0], tokens.shape[1])


def positions_of(tokens: Tensor) -> Tensor:
    """Each token's position in its own sample, [rows, length], whether `tokens` are packed or not."""
    if documents_of(tokens) is None or in_hand.rows is None:
        return torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    return in_hand.rows.positions[:, : tokens.shape[1]]


@contextmanager
def replacing(name: str) -> Iterator[None]:
    """Unlike a TorchFunctionMode, this costs other ops nothing. torch.compile looks into a `partial`."""
    ours: Any = getattr(F, name)
    if not hasattr(stock := ours, "stands_for"):
        ours = partial(_REPLACEMENTS[name], stock)
        ours.stands_for, ours.__name__, ours.users = stock, name, 0
        setattr(F, name, ours)
    # A Composer Trainer whose fit has failed may be closed during another's fit.
    ours.users += 1
    try:
        yield
    finally:
        ours.users -= 1
        if not ours.users:
            setattr(F, name, ours.stands_for)


def _attend(
    stock: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    rows = in_hand.rows
    is_self_attention = query.ndim == key.ndim == 4 and query.shape[2] == key.shape[2]
    documents = rows.documents(query.shape[0], query.shape[2]) if rows is not None and is_self_attention else None
    if documents is None:
        return stock(query, key, value, attn_mask, dropout_p, is_causal, **options)
    _require_seen_by_compiler(query, "nn.MultiheadAttention", ATTENTION)
    scale = options.get("scale")
    return attention(
        query, key, value, attn_mask, causal=is_causal, documents=documents, scale=scale, dropout=dropout_p
    )


def _cross_entropy(
    stock: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORED_LABEL,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if (rows := in_hand.rows) is not None and rows.targets.in_cross_entropy and not target.is_floating_point():
        _require_seen_by_compiler(target, "an nn.CrossEntropyLoss that is made in the step", CROSS_ENTROPY)
        counts = rows.is_target
        if rows.targets.shifted:
            counts = counts[:, 1:] if target.numel() < counts.numel() else counts.roll(-1, 1)
        if target.numel() == counts.numel():
            target, rows.has_hidden_targets = target.where(counts.reshape(target.shape), ignore_index), True
        if torch.compiler.is_dynamo_compiling() and size_average is None and reduce is None:
            # A graph would call `stock` by its name, and so come back here.
            return cross_entropy_loss(input, target, weight, _REDUCTIONS[reduction], ignore_index, label_smoothing)
    return stock(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


def _require_seen_by_compiler(tensor: Tensor, caller: str, name: str) -> None:
    if not torch.compiler.is_dynamo_compiling() and isinstance(tensor, FakeTensor):
        raise ValueError(
            f"torch.compile doesn't look into {caller}, so Packing can't tell it where each batch's samples lie. "
            f"Call F.{name} yourself, or leave that part uncompiled."
        )


_REDUCTIONS: dict[str, Any] = {"none": 0, "mean": 1, "sum": 2}
_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {ATTENTION: _attend, CROSS_ENTROPY: _cross_entropy}
