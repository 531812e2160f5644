"""Distillation: the divergence from a teacher's predictions at each learnt token (Hinton et al., arXiv 1503.02531)."""

import torch.nn.functional as F
from torch import Tensor, nn

from speed_strategy.recipe.config.objective import ObjectiveSection
from speed_strategy.recipe.data.batches import Batch, Traits
from speed_strategy.recipe.data.objectives.base import LOSS, Objective, targets_of
from speed_strategy.recipe.data.packing import IGNORED_LABEL


class Distillation(Objective):
    measured = (LOSS, "validation_divergence", "validation_perplexity", "validation_accuracy")
    reference: nn.Module

    def __init__(self, traits: Traits, teacher: nn.Module, options: ObjectiveSection) -> None:
        super().__init__(traits, teacher)
        self._temperature, self._alpha = options.temperature, options.alpha

    def total(self, model: nn.Module, batch: Batch) -> Tensor:
        divergence, logits, targets, balancing = self._compare(model, batch, training=True)
        if self._alpha == 1:
            return divergence + balancing
        return self._mixed(divergence, F.cross_entropy(logits, targets, reduction="sum")) + balancing

    def measure(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        divergence, logits, targets, _ = self._compare(model, batch, training=False)
        entropy = F.cross_entropy(logits, targets, reduction="sum")
        return [self._mixed(divergence, entropy), divergence, entropy, (logits.argmax(-1) == targets).sum()]

    def _mixed(self, divergence: Tensor, entropy: Tensor) -> Tensor:
        return self._alpha * divergence + (1 - self._alpha) * entropy

    def _compare(self, model: nn.Module, batch: Batch, training: bool) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        """The divergence, the student's logits and targets at the learnt tokens, and its balancing loss."""
        inputs, learnt = self.traits.inputs(batch, training=False), (targets := targets_of(batch)) != IGNORED_LABEL
        teachers = self.reference(model, inputs)[learnt].float()
        outputs, balancing = self.run(model, batch, training)
        logits = outputs.logits[learnt].float()
        student, teacher = ((each / self._temperature).log_softmax(-1) for each in (logits, teachers))
        # The factor keeps the gradient's size as the temperature changes.
        divergence = F.kl_div(student, teacher, log_target=True, reduction="sum") * self._temperature**2
        return divergence, logits, targets[learnt], balancing
