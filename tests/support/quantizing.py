"""Quantised runs, and their oracle: the `lora` recipe under DDP, on a base that bitsandbytes has rounded."""

import functools
import os
import shutil

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from support.adapting import load, write_base
from support.fitting import assert_close
from support.runs import tensors

bnb = pytest.importorskip("bitsandbytes")

IDS = torch.tensor([[1, 24, 22, 8, 2, 1, 4, 9, 2, 5]])
STEADY = ["model.lora.lora_dropout=0", "scheduler={name: constant, warmup_fraction: 0}"]
NF4 = [*STEADY, "model.quantization=nf4"]
ROUNDED = [*STEADY, "model.pretrained=rounded"]


def rounded(weight, quantization="nf4"):
    if quantization == "nf4":
        packed = bnb.functional.quantize_4bit(weight.contiguous(), quant_type="nf4", compress_statistics=True)
        return bnb.functional.dequantize_4bit(*packed)
    blocks = weight.flatten().split(256)
    steps = [block.abs().max().clamp(min=1e-30) / 127 for block in blocks]
    return torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)]).view_as(weight)


@torch.no_grad()
def write_rounded(source="base", folder="rounded", quantization="nf4"):
    """Its linear layers and experts, but not its head."""
    model = load(shutil.copytree(source, folder))
    for layer in model.modules():
        is_linear = isinstance(layer, torch.nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
        for weight in layer.parameters(recurse=False):
            if weight.ndim == 3 or (is_linear and weight.ndim == 2):
                weight = weight.t() if isinstance(layer, Conv1D) else weight
                weight.copy_(rounded(weight, quantization))
    model.save_pretrained(folder)
    return model


def unbalanced(family):
    """A balancing loss depends on how a step's batch is split among ranks."""
    return [] if family in ("gpt2", "llama") else ["model.config.output_router_logits=false"]


def write_bases(family, quantization="nf4", **options):
    write_base(family, **options)
    return write_rounded(quantization=quantization)


@torch.no_grad()
def assert_same_logits(model, expected, tolerance=1e-5):
    ours, theirs = (each.eval()(input_ids=IDS, use_cache=False).logits.float() for each in (model, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@functools.cache  # The kernels last as long as the result.
def use_plain_torch_in_simulation():
    """The simulator runs no PTX, so bitsandbytes' kernels give way to the plain torch that it has for any device."""
    if "SPEED_SIMULATOR_DEVICES" not in os.environ:
        return None
    from bitsandbytes.backends.default import ops
    from bitsandbytes.backends.utils import _get_4bit_code

    def bytes_to_floats(codes, scales, table, block, dtype):
        return ops._dequantize_blockwise_compute.__wrapped__(codes, scales, table, block, dtype)

    def nibbles_to_floats(codes, scales, block, kind, shape, dtype):
        table = _get_4bit_code(kind, codes.device)
        return ops._dequantize_4bit_compute.__wrapped__(codes.view(-1), scales, table, block, shape, dtype)

    library = torch.library.Library("bitsandbytes", "IMPL")
    bodies = {"dequantize_blockwise": bytes_to_floats, "dequantize_4bit": nibbles_to_floats}
    for name, body in (bodies | {"gemm_4bit": ops._gemm_4bit_default_impl}).items():
        torch.library._impls.discard(f"bitsandbytes/{name}/CUDA")
        library.impl(name, body, "CUDA")
    return library


def assert_same_adapters(run, oracle, tolerance=1e-5):
    actual, expected = (
        {name: value.cpu() for name, value in tensors(each).items() if "lora_" in name or "tokens_delta" in name}
        for each in (run, oracle)
    )
    assert any("lora_B" in name and value.abs().max() > 1e-3 for name, value in expected.items())
    assert_close(actual, expected, tolerance)
