"""How a run's examples share micro-batches, so that the model makes of each what it would make of it alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.data.token_budget import TokenBudgetOptions
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.packing import Rows
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.model.probe import Traits, probe


@dataclass(frozen=True, kw_only=True)
class Layout:
    """
    Attributes:
        by_length: Why examples are batched by length, one to a row. None if the data section has its way.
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


def choose_layout(recipe: Recipe, model: PreTrainedModel, sequences: Sequences) -> Layout:
    """Every rank comes to the same one by itself."""
    traits, rows, name = probe(model, recipe.data.sequence_length), sequences.train, model.config.model_type
    if recipe.data.packing and rows.corpus.targets is None:
        # Packed text has no padding, and its documents are meant to run on.
        return Layout(traits=replace(traits, needs_mask=False))
    if not traits.pads:
        reason = f"padding changes what this {name} computes, so each has a micro-batch to itself"
        return Layout(traits=traits, by_length=reason, longest_shared=0)
    lengths, limit = np.concatenate([rows.lengths, sequences.validation.lengths]), _rescaling_length(model.config)
    if limit is not None and lengths.min() <= limit < lengths.max():
        reason = (
            f"one of over {limit:,} tokens rescales the positions of its whole micro-batch, so it has one to itself"
        )
        return Layout(traits=traits, by_length=reason, longest_shared=limit)
    if recipe.data.packing and not traits.packs:
        reason = "needs a padding mask" if traits.needs_mask else "doesn't keep packed examples apart"
        return Layout(traits=traits, by_length=f"this {name} {reason}")
    return Layout(traits=traits)


def _rescaling_length(config: PreTrainedConfig) -> int | None:
    """LongRoPE has other frequencies for a batch with a position beyond this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for options in (rope, *rope.values()):
        if isinstance(options, dict) and options.get("rope_type") == "longrope":
            return options["original_max_position_embeddings"]
    return None
