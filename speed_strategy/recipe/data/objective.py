"""A step's loss: the mean over all its learnt tokens, however they are split among micro-batches and ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.recipe.data.batches import Batch
from speed_strategy.recipe.data.packing import IGNORED_LABEL


class Objective:
    def __init__(self, adds_loss: bool, ranks_differ: bool) -> None:
        """Ranks learn equal numbers of tokens only from packed text."""
        self._adds_loss, self._ranks_differ = adds_loss, ranks_differ
        self._per_rank = torch.ones(())

    def begin_step(self, micro_batches: Sequence[Batch], device: torch.device, world_size: int) -> None:
        """All ranks must call this, with batches on the host. The sum stays on the device, so nothing waits for it."""
        count = torch.full((), sum(int(_count(batch)) for batch in micro_batches), device=device)
        if self._ranks_differ and world_size > 1:
            torch.distributed.all_reduce(count)
        # Under bf16-true, a quotient of integers would be a bf16.
        self._per_rank = count.clamp(min=1).float() / (world_size if self._ranks_differ else 1)

    def loss(self, outputs: Any, batch: Batch, parts: float) -> Tensor:
        """For a trainer that divides it by `parts`, sums over micro-batches, and takes the mean over ranks.

        What the model adds to the cross-entropy weighs as the micro-batch's tokens do.
        """
        if self._adds_loss:
            mean = outputs.loss
        else:
            # Shifting the logits would copy them. A fused head sees through these calls, and never makes them all.
            targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
            mean = F.cross_entropy(outputs.logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED_LABEL)
        count = _count(batch)
        # A length warm-up may leave only prompts, and the mean over no tokens is NaN.
        return mean.where(count > 0, 0.0) * (count * parts / self._per_rank)


def _count(batch: Batch) -> Tensor:
    return (batch["labels"][:, 1:] != IGNORED_LABEL).sum()
