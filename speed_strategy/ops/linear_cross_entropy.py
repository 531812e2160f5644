"""A linear head and its cross-entropy, a chunk of tokens at a time, so that the full logits never exist."""

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_variadic

from speed_strategy.ops.head_loss import head_loss
from speed_strategy.ops.loss import LossOptions, check_options, check_target


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(input, weight, bias), target, ...)`, holding the logits of only `chunk_size` tokens.

    `input` is [..., features], `weight` [classes, features], `target` [...] and `bias` [classes]. Autocast applies as
    it does to `F.linear`. The default `chunk_size` is large enough for matrix products to run at full rate.
    """
    options = LossOptions(ignore_index, label_smoothing, z_loss, logit_cap)
    # A weight that is sharded or held in another dtype can then stand in for itself, as it does in F.linear.
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(
            linear_cross_entropy,
            (input, weight, bias),
            input,
            weight,
            target,
            bias,
            reduction=reduction,
            chunk_size=chunk_size,
            **options._asdict(),
        )
    check_options(options, reduction)
    _check_chunk_size(chunk_size)
    check_target(target, "input", input)
    _check_head(input, weight, bias)
    dtype = _logits_dtype(input, weight, bias)
    tokens, labels = input.reshape(target.numel(), input.shape[-1]), target.long().reshape(-1)
    loss = head_loss(tokens, weight, bias, labels, dtype, reduction, chunk_size, options)
    return loss.view(target.shape) if reduction == "none" else loss


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` as a module. It has no parameters: the head stays in the model, tied or not."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_cap: float | None = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        check_options(LossOptions(ignore_index, label_smoothing, z_loss, logit_cap), reduction)
        _check_chunk_size(chunk_size)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_cap = logit_cap
        self.chunk_size = chunk_size

    def forward(self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(
            input,
            weight,
            target,
            bias,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            logit_cap=self.logit_cap,
            chunk_size=self.chunk_size,
        )


def _check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}. Use a number of tokens above 0, or None for the default.")


def _check_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and weight {tuple(weight.shape)}. "
            f"Give weight the shape (classes, {input.shape[-1]}), with at least one class."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}. Give it one element for each class: {weight.shape[0]}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != input.device:
            raise ValueError(f"input is on {input.device} and {name} on {tensor.device}. Move them to one device.")


def _logits_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `F.linear` would work in."""
    given = [tensor.dtype for tensor in (input, weight, bias) if tensor is not None]
    dtypes, device_type = given, input.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        lower = torch.get_autocast_dtype(device_type)
        dtypes = [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in given]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(f"input and the head have the dtypes {given}. Cast them to one dtype, or use autocast.")
    return dtypes[0]
