"""Runs of the `qlora` recipe, and their oracle: the `lora` recipe under DDP, on a base that bitsandbytes has rounded."""

import shutil

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from support.adapting import load, write_base
from support.fitting import assert_close
from support.runs import tensors

bnb = pytest.importorskip("bitsandbytes")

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


def write_bases(family, quantization="nf4", **options):
    write_base(family, **options)
    return write_rounded(quantization=quantization)


def assert_same_adapters(run, oracle, tolerance=1e-5):
    actual, expected = (
        {name: value.cpu() for name, value in tensors(each).items() if "lora_" in name or "tokens_delta" in name}
        for each in (run, oracle)
    )
    assert any("lora_B" in name and value.abs().max() > 1e-3 for name, value in expected.items())
    assert_close(actual, expected, tolerance)
