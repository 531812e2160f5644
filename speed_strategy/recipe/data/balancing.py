"""The loss that keeps a mixture's experts evenly used (Fedus et al., arXiv 2101.03961), over a batch's real tokens.

A model's own code needs a padding mask for that, which would rule out packing and the fastest attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from speed_strategy.data.kept_tokens import routed_mask


class Balancing(NamedTuple):
    """`choices` is the number of experts that each token goes to."""

    coefficient: float
    choices: int

    def loss(self, router_logits: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Each layer has [tokens, experts] logits. As in transformers, shares are taken over all layers together."""
        sums = []
        for logits in router_logits:
            weights = routed_mask(logits, mask)[:, None].float()
            probabilities = logits.softmax(-1, dtype=torch.float32)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self.choices).indices, 1.0)
            sums.append(torch.stack([(chosen * weights).sum(0), (probabilities * weights).sum(0)]))
        counts, probabilities = torch.stack(sums).sum(0)
        tokens = (counts.sum() / self.choices).clamp(min=1)
        return self.coefficient * len(counts) * (counts / tokens * probabilities / tokens).sum()
