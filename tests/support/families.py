"""Tiny transformers models, and a comparison of a fused model with its plain twin."""

import copy

import torch
import transformers

from speed_strategy import fuse

VOCABULARY = 67
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def build(family, **options):
    """Its norm weights and biases are random, since ones and zeros would hide their misuse."""
    if family not in ("gpt2", "bert", "gpt_neox"):
        options = {"num_key_value_heads": 2, "head_dim": 8} | options
    config = transformers.AutoConfig.for_model(family, **_SIZES | options)
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.1)
    return model


def padded_batch(length=20):
    tokens = torch.randint(3, VOCABULARY, (3, length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 5], [7]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def twins(model):
    """The model fused, a plain copy, and the report."""
    plain = copy.deepcopy(model)
    return model, plain, fuse(model)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


def nodes_under(tensor):
    """Each autograd node that the tensor depends on."""
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += {following for following, _ in node.next_functions if following and following not in nodes}
    return nodes


def train_once(model, batch):
    torch.manual_seed(1)
    output = model(**batch)
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits.clone(), "gradients": gradients(model), "next": torch.rand(1)}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
