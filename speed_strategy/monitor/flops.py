"""The arithmetic that a model needs for a token, and that a device can do in a second."""

import re

import torch
from torch import nn

from speed_strategy.monitor.timeline import Clock

# NVIDIA's figures without sparsity, in TFLOP/s: 16-bit with fp32 sums, TF32, and fp32. The first that matches counts.
_PEAKS = {
    r"H[12]00 NVL": (835, 417, 60),
    r"H100 PCIe": (756, 378, 51),
    r"H100|G?H200": (989, 495, 67),
    r"A100": (312, 156, 19.5),
    r"A10": (125, 62.5, 31.2),
    r"L40S": (362, 183, 91.6),
    r"L40": (181, 90.5, 90.5),
    r"L4": (121, 60, 30.3),
    r"V100-PCIE": (112, 14, 14),
    r"V100": (125, 15.7, 15.7),
    r"T4": (65, 8.1, 8.1),
}


def listed_peak(name: str, dtype: torch.dtype) -> float | None:
    """The published FLOP/s of a GPU with this name. None for an unknown one or a MIG slice."""
    peaks = next((peaks for pattern, peaks in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)
    if peaks is None or "MIG" in name or dtype.itemsize > 4:
        return None
    return 1e12 * peaks[0 if dtype.itemsize == 2 else 1 if _uses_tf32() else 2]


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, the older flag raises once the newer has been set.
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else bool(matmul.allow_tf32)


def device_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type == "cuda":
        return listed_peak(torch.cuda.get_device_name(device), dtype) or _measured_peak(device, dtype, 4096)
    # A CPU without bf16 instructions does best in fp32, and one that emulates them is slow to measure.
    rates = [_measured_peak(device, torch.float32, 1024 if torch.get_num_threads() < 8 else 2048)]
    if dtype == torch.bfloat16 and (trial := _measured_peak(device, dtype, 256)) and trial > (rates[0] or 0) / 4:
        rates.append(_measured_peak(device, dtype, 1024))
    return max(filter(None, rates), default=None)


def _measured_peak(device: torch.device, dtype: torch.dtype, size: int) -> float | None:
    """The best of a few square matrix products. It draws no random numbers."""
    clock, times = Clock(device), []
    factor = torch.ones(size, size, dtype=dtype, device=device)
    product = torch.empty_like(factor)
    for _ in range(4):
        start = clock.now()
        torch.mm(factor, factor, out=product)
        (end := clock.now()).synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return max((2 * size**3 / seconds for seconds in times if seconds > 0), default=None)


class ModelFlops:
    """The count of PaLM's appendix B: matrix products of forward and backward, and nothing that is recomputed."""

    def __init__(self, model: nn.Module) -> None:
        weights = [
            weight
            for module in model.modules()
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for weight in (*module.parameters(recurse=False), *_quantized_weights(module))
            if weight.ndim >= 2
        ]
        # How often a token meets a convolution's kernel, or a stack of experts, doesn't show in its shape.
        self._known = bool(weights) and all(weight.ndim == 2 for weight in weights)
        # A frozen weight passes gradients on, but gets none.
        self._weights = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
        self._attention = 12 * _attention_width(model)

    def per_token(self, length: float) -> float | None:
        return self._weights + self._attention * length if self._known else None


def _quantized_weights(module: nn.Module) -> list[torch.Tensor]:
    """On the meta device. A recipe's quantised layer holds them as flat bytes."""
    shapes = getattr(module, "weight_shapes", {})
    return [torch.empty(shape, device="meta") for name, shape in shapes.items() if name not in module._parameters]


def _attention_width(model: nn.Module) -> int:
    """Heads times their size, summed over the layers."""
    for module in model.modules():
        config = getattr(module, "config", None)
        layers, heads, width = (
            getattr(config, key, None) for key in ("num_hidden_layers", "num_attention_heads", "hidden_size")
        )
        if layers and heads and width:
            return layers * heads * (getattr(config, "head_dim", None) or width // heads)
    return sum(module.embed_dim for module in model.modules() if isinstance(module, nn.MultiheadAttention))
