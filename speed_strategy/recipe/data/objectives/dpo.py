"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.recipe.config.objective import ObjectiveSection
from speed_strategy.recipe.data.batches import SIDE_IDS, Batch, Traits
from speed_strategy.recipe.data.objectives.base import LOSS, Objective, targets_of
from speed_strategy.recipe.data.packing import IGNORED_LABEL

_REWARDS = ("reward_accuracy", "reward_margin")
# Before training, the model and its reference may still round differently.
_TIE = 1e-4


class DirectPreference(Objective):
    measured = (LOSS, *(f"validation_{name}" for name in _REWARDS))
    reference: nn.Module

    def __init__(self, traits: Traits, reference: nn.Module, options: ObjectiveSection, batch_size: int) -> None:
        super().__init__(traits, reference)
        self._beta, self._smoothing, self._most_sides = options.beta, options.label_smoothing, 2 * batch_size
        self._unreported: list[Tensor] = []

    def count(self, batch: Batch) -> Tensor:
        return self._members(batch)[::2].any(1).sum()

    def total(self, model: nn.Module, batch: Batch) -> Tensor:
        loss, *rewards = self._compare(model, batch, training=True)
        self._unreported.append(torch.stack([each.detach().float() for each in (*rewards, self.count(batch))]))
        return loss

    def measure(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        return self._compare(model, batch, training=False)

    def _compare(self, model: nn.Module, batch: Batch, training: bool) -> list[Tensor]:
        inputs, learnt = self.traits.inputs(batch, training=False), (targets := targets_of(batch)) != IGNORED_LABEL

        def log_probs(logits: Tensor) -> Tensor:
            return logits[learnt].float().log_softmax(-1).gather(-1, targets[learnt][:, None])[:, 0]

        before, members = log_probs(self.reference(model, inputs)), self._members(batch)
        outputs, balancing = self.run(model, batch, training)
        gains = log_probs(outputs.logits) - before
        # On a GPU, index_add would sum in another order each time.
        rewards = self._beta * gains.where(members[:, learnt.flatten()], 0.0).sum(1)
        margins, is_pair = rewards[::2] - rewards[1::2], members[::2].any(1)
        losses = -(1 - self._smoothing) * F.logsigmoid(margins) - self._smoothing * F.logsigmoid(-margins)
        return [losses.where(is_pair, 0.0).sum() + balancing, (margins > _TIE).sum(), margins.sum()]

    def _members(self, batch: Batch) -> Tensor:
        """For each side of each pair, the positions that predict its learnt tokens."""
        sides = batch[SIDE_IDS].where(targets_of(batch) != IGNORED_LABEL, -1).flatten()
        return sides == torch.arange(self._most_sides, device=sides.device)[:, None]

    def take_metrics(self, device: torch.device, ranks: int) -> dict[str, float]:
        sums = sum(self._unreported, torch.zeros(len(_REWARDS) + 1, dtype=torch.float32, device=device))
        self._unreported = []
        if ranks > 1:
            torch.distributed.all_reduce(sums)
        return dict(zip(_REWARDS, (sums[:-1] / sums[-1].clamp(min=1)).tolist(), strict=True))
