"""The cross-entropy of each learnt token, weighted by its sequence's chance under loss pruning."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.data.feed import Feed
from speed_strategy.data.pruning.weighting import Tally
from speed_strategy.recipe.config.pruning import SequencePruning
from speed_strategy.recipe.data.batches import PLACES, Batch, Traits
from speed_strategy.recipe.data.objectives.base import targets_of
from speed_strategy.recipe.data.objectives.next_token import NextToken
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.sequence_parallel import share_of

_LOSSES_KEY = "sequence_losses"


class PrunedNextToken(NextToken):
    _tally: Tally

    def __init__(self, traits: Traits, pruning: SequencePruning) -> None:
        if traits.adds_loss:
            raise RecipeError(
                "loss_pruning needs each sequence's loss, but this model adds a term of its own to a batch's. Turn "
                "that off in model.config, or add loss_pruning=null."
            )
        super().__init__(traits)
        self.pruning = pruning

    def with_places(self, prepared: Iterable[Batch], feed: Feed) -> list[Batch]:
        """A step's micro-batches, as the feed prepares them. The places go with them, since Composer may join them."""
        batches, ids, weights, count = [], [], [], 0
        for batch in prepared:
            places = count + torch.arange(len(feed.ids))
            count += len(places)
            batches.append(batch | {PLACES: places[:, None].expand_as(batch["labels"]).contiguous()})
            ids.append(feed.ids)
            weights.append(feed.weights)
        self._tally = Tally(self.pruning.table, feed.step, np.concatenate(ids), np.concatenate(weights))
        return batches

    def total(self, model: nn.Module, batch: Batch) -> Tensor:
        """A balancing loss is of the batch as a whole, and has no weights."""
        outputs, balancing = self.run(model, batch, training=True)
        logits, targets, places, ranks = outputs.logits, targets_of(batch), batch[PLACES], 1
        if 1 < self.share[1] <= targets.shape[1]:
            own, ranks = share_of(targets.shape[1], *self.share), self.share[1]
            logits, targets, places = logits[:, own], targets[:, own], places[:, own]
        losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        return self._tally.weighted_sum(losses.view_as(targets), targets != IGNORED_LABEL, places) * ranks + balancing

    def checkpoint_entries(self) -> dict[str, Any]:
        """All ranks must call this."""
        self.pruning.table.merge(self.pruning.ranks)
        return {_LOSSES_KEY: self.pruning.table.state_dict()}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        self.pruning.load_losses(checkpoint.get(_LOSSES_KEY, {}))
