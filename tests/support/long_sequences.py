"""A small Llama for the tests of tiles and of offloaded activations."""

from contextlib import contextmanager
from unittest.mock import patch

import peft
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from speed_strategy.zero.offload import activations
from support.fitting import Task, adamw
from support.ranks import rank

SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}


class LongLlama(nn.Module):
    """Rank 0's batch has 2 x 21 tokens, and each later rank's is shorter. `reentrant` turns on its own checkpoints."""

    def __init__(self, lora=False, dropout=0.0, reentrant=None, length=21, layers=3):
        super().__init__()
        self.length = length
        self.inner = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=layers, vocab_size=50, use_cache=False))
        if reentrant is not None:
            self.inner.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if lora:
            options = {"r": 4, "lora_dropout": dropout, "init_lora_weights": False, "target_modules": "all-linear"}
            self.inner = peft.get_peft_model(self.inner, peft.LoraConfig(**options))

    def batch(self, generator):
        return (torch.randint(50, (2, self.length // (1 + 4 * rank())), generator=generator),)

    def forward(self, ids):
        return self.inner(input_ids=ids, labels=ids).loss


def long_task(**options):
    return Task(lambda: LongLlama(**options), adamw)


@contextmanager
def offloading_small_tensors():
    """In several pages each. It yields a list that gets an entry for each tensor that is read back."""
    fetched, get = [], activations.ActivationStore.get
    counting = patch.object(activations.ActivationStore, "get", lambda *args: fetched.append(None) or get(*args))
    with patch.multiple(activations, _SMALLEST=256, _PAGE=4096), counting:
        yield fetched
