"""Divides the work of a causal model's head, when the model is given labels and computes its loss itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.sequence_parallel.stack import Stack, digest_of
from speed_strategy.zero.comm.sequence_group import Meeting, Pass


class SharedLoss:
    """Takes the place of transformers' loss for causal models. A fused head makes only the logits that are read."""

    def __init__(self, stock: Callable[..., Tensor], stack: Stack) -> None:
        self._stock, self._stack = stock, stack

    def __reduce__(self) -> Any:
        return partial, (self._stock,)

    @torch.compiler.disable
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        split, self._stack.latest = self._stack.latest, None
        targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        # `Packing` may have put a function in its place that needs the targets of whole rows.
        is_stock = not hasattr(F.cross_entropy, "stands_for")
        if split is not None and is_stock and logits.shape[:-1] == targets.shape == (split.rows, split.length):
            kind = Pass.FORWARD if torch.is_grad_enabled() else Pass.WITHOUT_GRADIENTS
            if split.group.is_usable and split.group.meet(kind, digest_of("loss", [targets])) is Meeting.TOGETHER:
                count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
                own = slice(split.start, split.start + split.own)
                logits, targets = logits[:, own].contiguous(), targets[:, own].contiguous()
                return split.total(self._stock(logits, None, vocab_size, count, ignore_index, targets, **kwargs))
        return self._stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
