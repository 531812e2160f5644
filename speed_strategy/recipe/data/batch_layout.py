"""How a run's examples share micro-batches, so that the model makes of each what it would make of it alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch
from speed_strategy.recipe.data.packing import Rows
from speed_strategy.recipe.data.sequences import Sequences


@dataclass(frozen=True, kw_only=True)
class Traits:
    """
    Attributes:
        adds_loss: Whether the model adds a term to the cross-entropy, such as a router's.
        packs: Whether examples in one row stay apart if positions start again at each.
        needs_mask: Whether padding on the right changes a result unless it is masked.
        pads: Whether it changes none, given the mask if that is needed.
    """

    adds_loss: bool = False
    packs: bool = True
    needs_mask: bool = False
    pads: bool = True

    def inputs(self, batch: Batch, training: bool) -> dict[str, Any]:
        # A mask rules out the fastest attention, and stops transformers from looking for packed examples.
        unused = {"attention_mask": not self.needs_mask, "labels": not (self.adds_loss and training)}
        return {key: value.long() for key, value in batch.items() if not unused.get(key)} | {"use_cache": False}


@dataclass(frozen=True, kw_only=True)
class BatchLayout:
    """
    Attributes:
        by_length: Why examples are batched by length, one to a row. None if they are batched as the data section says.
        longest_shared: A longer example has a micro-batch to itself. None for no limit.
    """

    traits: Traits = field(default_factory=Traits)
    by_length: str | None = None
    longest_shared: int | None = None

    def arrange(self, sequences: Sequences) -> Sequences:
        if not self.by_length:
            return sequences
        train, validation = (replace(rows, firsts=None, width=None) for rows in (sequences.train, sequences.validation))
        return replace(sequences, train=train, validation=validation)

    def budget(self, recipe: Recipe, rows: Rows) -> TokenBudgetOptions:
        """Unless the recipe has its own, a micro-batch has as many positions as the data section gives it."""
        data = recipe.data
        options: dict[str, Any] = recipe.token_budget or {
            "max_tokens": data.batch_size * data.sequence_length,
            "max_batch_size": None if data.packing else data.batch_size,
        }
        lengths = rows.lengths
        if self.longest_shared is not None:
            lengths = np.where(lengths > self.longest_shared, np.maximum(lengths, options["max_tokens"]), lengths)
        return TokenBudgetOptions({"seqlen": lengths}, **options, seed=recipe.seed)

    def validation_batch_size(self, recipe: Recipe, rows: Rows) -> int:
        data = recipe.data
        if not self.by_length:
            return data.batch_size
        longest = int(rows.lengths.max())
        if self.longest_shared is not None and longest > self.longest_shared:
            return 1
        return data.batch_size * data.sequence_length // longest if data.packing else data.batch_size
