"""The loss that keeps a mixture's experts evenly used (Fedus et al., arXiv 2101.03961), over a batch's real tokens.

A model's own code needs a padding mask for that, which would rule out packing and the fastest attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Balancing(NamedTuple):
    """`choices` is the number of experts that each token goes to."""

    coefficient: float
    choices: int

    def loss(self, router_logits: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Each layer has [tokens, experts] logits. As in transformers, shares are taken over all layers together."""
        real, sums = mask.reshape(-1, 1).float(), []
        for logits in router_logits:
            # A layer that drops tokens has kept real ones.
            weights = real if len(logits) == len(real) else real.new_ones(len(logits), 1)
            probabilities = logits.softmax(-1, dtype=torch.float32)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self.choices).indices, 1.0)
            sums.append(torch.stack([(chosen * weights).sum(0), (probabilities * weights).sum(0)]))
        counts, probabilities = torch.stack(sums).sum(0)
        tokens = (counts.sum() / self.choices).clamp(min=1)
        return self.coefficient * len(counts) * (counts / tokens * probabilities / tokens).sum()
