"""A step's loss is a mean over all its learnt tokens or pairs, however they are split among micro-batches and ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.recipe.data.batches import Batch, Traits
from speed_strategy.recipe.data.packing import IGNORED_LABEL

LOSS = "validation_loss"


class Objective(ABC):
    # What `measure` sums, in order.
    measured: tuple[str, ...]

    def __init__(self, traits: Traits, reference: nn.Module | None = None) -> None:
        """`reference` is called with the trained model and its inputs, and gives the logits to compare with."""
        self.traits, self.reference = traits, reference
        self._per_rank = torch.ones(())
        # This rank's place among those that take the same batches, and their number.
        self.share = 0, 1

    def count(self, batch: Batch) -> Tensor:
        """What the loss is a mean over."""
        return (batch["labels"][:, 1:] != IGNORED_LABEL).sum()

    @abstractmethod
    def total(self, model: nn.Module, batch: Batch) -> Tensor:
        """The training loss, summed over what `count` counts."""

    @abstractmethod
    def measure(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """For validation, sums over what `count` counts."""

    def run(self, model: nn.Module, batch: Batch, training: bool) -> tuple[Any, Tensor | float]:
        """The model's outputs, and in training its balancing loss, which weighs as the micro-batch's `count` does."""
        inputs = self.traits.inputs(batch, training)
        if not training or (balancing := self.traits.balancing) is None:
            return model(**inputs), 0.0
        outputs = model(**inputs, output_router_logits=True)
        return outputs, balancing.loss(outputs.router_logits, batch["attention_mask"]) * self.count(batch)

    def begin_step(self, micro_batches: Sequence[Batch], device: torch.device, ranks: int) -> None:
        """All of the `ranks` must call this, with batches on the host. Nothing waits for the sum on the device."""
        count = torch.full((), sum(int(self.count(batch)) for batch in micro_batches), device=device)
        if ranks > 1:
            torch.distributed.all_reduce(count)
        # Under bf16-true, a quotient of integers would be a bf16.
        self._per_rank = count.clamp(min=1).float() / ranks

    def loss(self, model: nn.Module, batch: Batch, parts: float) -> Tensor:
        """For a trainer that divides it by `parts`, sums over micro-batches, and takes the mean over ranks."""
        return self.total(model, batch) * (parts / self._per_rank)

    def sums(self, model: nn.Module, batch: Batch) -> Tensor:
        """To be added up over batches and ranks, for `means`."""
        return torch.stack([each.double() for each in (*self.measure(model, batch), self.count(batch))])

    def means(self, sums: Tensor) -> dict[str, float]:
        values = dict(zip(self.measured, sums[:-1] / sums[-1], strict=True))
        return {name: float(mean.exp() if name.endswith("perplexity") else mean) for name, mean in values.items()}

    def take_metrics(self, device: torch.device, ranks: int) -> dict[str, float]:
        """What training has shown since the last call, besides its loss. All ranks must call this."""
        return {}


def targets_of(batch: Batch) -> Tensor:
    """What each position is to predict. Shifting the logits instead would copy them."""
    return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
