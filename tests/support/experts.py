"""Tiny mixtures of experts, and a task that trains one."""

import torch
from torch import nn

from support.families import VOCABULARY
from support.ranks import rank
from support.tiny_models import tiny_model


def mixture(family, **options):
    """Its biases are random, and its experts' sums large enough to reach gpt-oss's limit."""
    model = tiny_model(family, **options)
    with torch.no_grad():
        for name, param in model.named_parameters():
            param.add_(torch.randn_like(param), alpha=0.5 if "gate_up_proj" in name else 0.1)
    return model.train()


class Mixture(nn.Module):
    """For `Task`. If it is `apart`, each rank's tokens go to two experts of their own in every layer."""

    def __init__(self, family="qwen3_moe", apart=False, **options):
        super().__init__()
        self.model = tiny_model(family, **options).train()
        for module in self.modules() if apart else ():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(_own_experts)

    def batch(self, generator):
        return (torch.randint(3, VOCABULARY, (2, 12), generator=generator),)

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def _own_experts(router, inputs, outputs):
    logits, weights, chosen = outputs
    return logits, weights, (torch.arange(2, device=chosen.device) + 2 * rank()).expand_as(chosen)
