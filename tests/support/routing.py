"""A mixture of experts that drops tokens, and its balancing loss in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

from speed_strategy.data.token_dropping import find_stack
from support.tiny_models import tiny_model

# Fewer than the first row has, and more than the others have. Holes make each layer's mask another.
KEPT = 6
MASK = torch.tensor([[int(flag) for flag in row] for row in ("1111111111", "0001111000", "1010010010")])


class Routed(nn.Module):
    """Checks in each pass that the model's balancing loss is that of each layer's kept, unpadded tokens."""

    def __init__(self, family="mixtral", **options):
        super().__init__()
        self.model = tiny_model(family, router_aux_loss_coef=0.5, **options).train()
        with torch.no_grad():
            for param in self.model.parameters():
                param.add_(torch.randn_like(param), alpha=0.1)
        self.blocks, self.checked = list(find_stack(self.model, None).values()), 0

    def run(self, ids, **inputs):
        """The outputs, and the loss that they should have for balancing. A dropped token leaves its block unchanged."""
        entered, kept, hooks = [], [], []
        for block in self.blocks:
            hooks.append(block.register_forward_pre_hook(lambda _, args: entered.append(args[0]), prepend=True))
            hooks.append(block.register_forward_hook(lambda _, args, out: kept.append((out != entered[-1]).any(-1))))
        outputs = self.model(ids, use_cache=False, output_router_logits=True, **inputs)
        for hook in hooks:
            hook.remove()
        # The families of these tests have their dense blocks first, and as many routers in each of the others.
        layers = outputs.router_logits
        kept = [each for each in kept for _ in range(max(len(layers) // len(kept), 1))][-len(layers) :]
        assert any(len(logits) < MASK.numel() for logits in layers)
        real = torch.cat([logits[MASK[own] == 1] for logits, own in zip(layers, kept, strict=True)])
        shares = real.softmax(-1)
        chosen = F.one_hot(shares.topk(2).indices, shares.shape[1]).sum(1).float()
        return outputs, shares.shape[1] * (chosen.mean(0) * shares.mean(0)).sum()

    def forward(self, ids):
        outputs, expected = self.run(ids, attention_mask=MASK, labels=ids)
        torch.testing.assert_close(outputs.aux_loss, expected, atol=1e-6, rtol=1e-6)
        self.checked += 1
        return outputs.loss


def tokens(seed=0):
    return torch.randint(3, 300, MASK.shape, generator=torch.Generator().manual_seed(seed))
