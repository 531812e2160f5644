"""The cross-entropy of each learnt token."""

import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.recipe.data.batches import Batch
from speed_strategy.recipe.data.objectives.base import LOSS, Objective, targets_of
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.sequence_parallel import share_of


class NextToken(Objective):
    measured = (LOSS, "validation_perplexity", "validation_accuracy")

    def total(self, model: nn.Module, batch: Batch) -> Tensor:
        """What the model adds to the cross-entropy weighs as the micro-batch's tokens do."""
        (outputs, balancing), count = self.run(model, batch, training=True), self.count(batch)
        if self.traits.adds_loss:
            mean = outputs.loss
        else:
            logits, targets = outputs.logits, targets_of(batch)
            if (ranks := self.share[1]) > 1 and targets.shape[1] >= ranks:
                # The ranks that split a sequence divide the head's work too, and the trainer takes their mean.
                own = share_of(targets.shape[1], *self.share)
                logits, targets = logits[:, own], targets[:, own]
                count = (targets != IGNORED_LABEL).sum() * ranks
            mean = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED_LABEL)
        # A micro-batch may have only prompts or padding, and the mean over no tokens is NaN.
        return mean.where(count > 0, 0.0) * count + balancing

    def measure(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        learnt = (targets := targets_of(batch)) != IGNORED_LABEL
        logits = model(**self.traits.inputs(batch, training=False)).logits[learnt].float()
        entropy = F.cross_entropy(logits, targets[learnt], reduction="sum")
        return [entropy, entropy, (logits.argmax(-1) == targets[learnt]).sum()]
