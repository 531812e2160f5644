"""Finds out how examples can share a batch without changing what the model computes for each."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batch_layout import BatchLayout, Traits
from speed_strategy.recipe.data.batches import Batch, collate
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.stand_in import SPAN, stand_in_for

# Of the logits' spread. Parts that compute in float32 round to about 1e-6 of it, and leaks come to 1e-2 or more.
_TOLERANCE = 1e-4


def choose_layout(recipe: Recipe, model: PreTrainedModel, sequences: Sequences) -> BatchLayout:
    """Every rank works out the same layout, without communicating."""
    traits, rows, name = probe(model, recipe.data.sequence_length), sequences.train, model.config.model_type
    if recipe.data.packing and rows.corpus.targets is None:
        # Packed text has no padding, and its documents are meant to run on.
        return BatchLayout(traits=replace(traits, needs_mask=False))
    if not traits.pads:
        reason = f"padding changes what this {name} computes, so each has a micro-batch to itself"
        return BatchLayout(traits=traits, by_length=reason, longest_shared=0)
    lengths, limit = np.concatenate([rows.lengths, sequences.validation.lengths]), _rescaling_length(model.config)
    if limit is not None and lengths.min() <= limit < lengths.max():
        reason = (
            f"one of over {limit:,} tokens rescales the positions of its whole micro-batch, so it has one to itself"
        )
        return BatchLayout(traits=traits, by_length=reason, longest_shared=limit)
    if recipe.data.packing and not traits.packs:
        reason = "needs a padding mask" if traits.needs_mask else "doesn't keep packed examples apart"
        return BatchLayout(traits=traits, by_length=f"this {name} {reason}")
    return BatchLayout(traits=traits)


def _rescaling_length(config: PreTrainedConfig) -> int | None:
    """LongRoPE has other frequencies for a batch with a position beyond this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for options in (rope, *rope.values()):
        if isinstance(options, dict) and options.get("rope_type") == "longrope":
            return options["original_max_position_embeddings"]
    return None


def probe(model: PreTrainedModel, length: int) -> Traits:
    """For sequences of up to `length` tokens. It reads nothing of the model but its class and configuration."""
    name = model.config.model_type
    remedy = "Correct model.config, or choose another model."
    with blame(f"Cannot try out how the {name} treats a batch", remedy), stand_in_for(model, length) as stand_in:
        trial = _Trial(stand_in, length)
        if not trial.is_causal():
            keys = [key for key in ("is_decoder", "is_causal", "causal") if getattr(model.config, key, None) is False]
            raise RecipeError(
                f"As it is configured, the {name} lets a token see those after it, so it can't learn to predict them. "
                + (f"Add model.config.{keys[0]}=true." if keys else "Choose a causal language model.")
            )
        traits = trial.traits
        if trial.pads(traits):
            return replace(traits, packs=trial.packs())
        traits = replace(traits, packs=False, needs_mask=True)
        return traits if trial.pads(traits) else replace(traits, needs_mask=False, pads=False)


class _Trial:
    def __init__(self, model: PreTrainedModel, length: int) -> None:
        self._model = model
        vocabulary = model.config.get_text_config().vocab_size
        # Each is longer than a window, and the second starts inside one. Special ids are at a vocabulary's ends.
        sizes = [max(min(size, length // 2), 2) for size in (2 * SPAN - 1, 2 * SPAN + 1)]
        self._examples = [torch.randint(vocabulary // 4, vocabulary // 2 + 1, (size,)) for size in sizes]
        self._width = min(sum(sizes) + 2, max(length, sum(sizes)))
        self.traits = Traits(adds_loss=self._adds_loss())
        self._alone = [self._run([{"input_ids": ids}], self.traits) for ids in self._examples]

    def _adds_loss(self) -> bool:
        """A family that has a cross-entropy of its own may not even shift the labels, so its loss is never used."""
        calls: list[None] = []

        def nothing(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(None)
            return torch.zeros(())

        self._model.loss_function = nothing
        ids = self._examples[0][None]
        loss = self._model(input_ids=ids, labels=ids, use_cache=False).loss
        return bool(calls and loss)

    def _run(self, samples: list[Batch], traits: Traits, width: int | None = None) -> tuple[Tensor, Tensor]:
        """The first row's logits, and what the model adds to the loss."""
        batch = collate([sample | {"labels": sample["input_ids"]} for sample in samples], width)
        outputs = self._model(**traits.inputs(batch, training=True))
        return outputs.logits[0, : len(samples[0]["input_ids"])], outputs.loss if traits.adds_loss else torch.zeros(())

    def is_causal(self) -> bool:
        ids = self._examples[1].clone()
        half = len(ids) // 2
        ids[half:] += 1
        return _agree(self._run([{"input_ids": ids}], self.traits)[0][:half], self._alone[1][0][:half])

    def pads(self, traits: Traits) -> bool:
        logits, added = self._run([{"input_ids": self._examples[0]}], traits, self._width)
        return _agree(logits, self._alone[0][0]) and torch.allclose(added, self._alone[0][1], rtol=1e-6, atol=0)

    def packs(self) -> bool:
        positions = torch.cat([torch.arange(len(ids)) for ids in self._examples])
        sample = {"input_ids": torch.cat(self._examples), "position_ids": positions}
        try:
            logits, _ = self._run([sample, sample], self.traits, self._width)
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes no positions, or others than these.
            return False
        return _agree(logits, torch.cat([logits for logits, _ in self._alone]))


def _agree(logits: Tensor, expected: Tensor) -> bool:
    # A model may rule tokens out with the lowest number there is.
    spread = (expected - expected.median()).abs().median()
    return torch.allclose(logits, expected, rtol=0, atol=_TOLERANCE * float(spread))
