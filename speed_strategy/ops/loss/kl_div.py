"""The divergence of a student's linear head from a teacher's, a chunk of tokens at a time.

As in `linear_cross_entropy`, a mean or a sum has its gradients made in forward, and otherwise backward makes the logits
again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from speed_strategy.ops.core.autocast import without_autocast
from speed_strategy.ops.core.library import define, needs_reference, reference_gradients
from speed_strategy.ops.core.pages import on_huge_pages
from speed_strategy.ops.loss import linear_chunks
from speed_strategy.ops.loss.heads import (
    check_chunk_size,
    count_classes,
    empty_gradients,
    head_operands,
    or_empty,
    reference_logits,
    scaled,
)
from speed_strategy.ops.loss.kl_div_kernel import (
    DivergenceRows,
    Softening,
    reference_divergences,
    run_divergence_kernel,
)
from speed_strategy.ops.loss.linear_chunks import logit_chunks, run_pass
from speed_strategy.ops.loss.options import LossOptions, check_cap, check_options, check_temperature, reduce_losses


def linear_kl_div(
    input: Tensor,
    weight: Tensor | None,
    teacher_input: Tensor,
    teacher_weight: Tensor | None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    logit_cap: float | None = None,
    teacher_logit_cap: float | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
) -> Tensor:
    """KL(teacher || student) for each token, in fp32, where each is `softmax(F.linear(...) / temperature)`.

    The inputs are [..., features] and the weights [classes, features]. The teacher may have its own number of features
    and its own dtype, and gets no gradient. Autocast applies as it does to `F.linear`. With None for a weight, its
    input holds the logits. The result isn't multiplied by the square of the temperature.

    Args:
        teacher_temperature: By default it is the student's.
        logit_cap, teacher_logit_cap: Before the temperature, the logits become `cap * tanh(logits / cap)`.
        reduction: "mean" or "sum" over the tokens, or "none" for a result of the shape [...].
        chunk_size: The most tokens whose logits are held at a time.
    """
    teacher_temperature = temperature if teacher_temperature is None else teacher_temperature
    check_options(LossOptions(logit_cap=logit_cap, temperature=temperature), reduction)
    check_temperature(teacher_temperature, "teacher_temperature")
    check_cap(teacher_logit_cap, "teacher_logit_cap")
    softening = [float(each or 0) for each in (temperature, teacher_temperature, logit_cap, teacher_logit_cap)]
    check_chunk_size(chunk_size)
    input, weight, bias = head_operands(input, weight, bias)
    teacher = head_operands(teacher_input, teacher_weight, teacher_bias, "teacher_")
    shape, teacher_shape = ((*rows.shape[:-1], count_classes(rows, w)) for rows, w in ((input, weight), teacher[:2]))
    if shape != teacher_shape:
        raise ValueError(
            f"The student's logits have shape {shape} and the teacher's {teacher_shape}. "
            "Give both the same tokens and the same classes."
        )
    if input.device != teacher_input.device:
        raise ValueError(
            f"input is on {input.device} and teacher_input on {teacher_input.device}. Move them to one device."
        )

    student = (_as_rows(input), weight, bias)
    trained = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in student]
    tensors = (*student, *(_constant(tensor, saved=any(trained)) for tensor in (_as_rows(teacher[0]), *teacher[1:])))
    if needs_reference(*tensors):
        loss = _reference(*tensors, softening, reduction)
    else:
        # Until backward the loss scale is unknown, and no other scale is sure to fit products rounded to fp16.
        in_range = input.dtype != torch.float16 or linear_chunks.products_reach_fp32(input.device)
        early = reduction != "none" and weight is not None and in_range
        loss = _FORWARD(*tensors, softening, reduction, [early and each for each in trained], chunk_size)[0]
    return loss.view(shape[:-1]) if reduction == "none" else loss


def _as_rows(input: Tensor) -> Tensor:
    return input.reshape(input.shape[:-1].numel(), input.shape[-1])


def _constant(tensor: Tensor | None, saved: bool) -> Tensor | None:
    if tensor is None:
        return None
    # Autograd refuses to save what a teacher has made under inference_mode.
    return tensor.clone() if saved and not torch.compiler.is_compiling() and tensor.is_inference() else tensor.detach()


def _reference(*arguments: Any) -> Tensor:
    *tensors, softening, reduction = arguments
    losses = reference_divergences(
        reference_logits(*tensors[:3]), reference_logits(*tensors[3:]), Softening(*softening)
    )
    return reduce_losses(losses, len(losses), reduction)


def _run_chunks(
    tensors: Sequence[Any],
    softening: Sequence[float],
    upstream: Tensor | None,
    wanted: Sequence[bool],
    chunk_size: int | None,
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Each token's divergence, and the student's `wanted` gradients: in fp32, unless they are those of its logits."""
    input, weight, bias, teacher_input, teacher_weight, teacher_bias = tensors
    losses = input.new_empty(len(input), dtype=torch.float32)
    teacher = logit_chunks(teacher_input, teacher_weight, teacher_bias, chunk_size)

    def kernel(chunk: slice, logits: Tensor) -> None:
        rows = DivergenceRows(logits, next(teacher)[1], losses[chunk], None if upstream is None else upstream[chunk])
        run_divergence_kernel(rows, Softening(*softening))

    with without_autocast(input.device):
        if weight is not None:
            return losses, run_pass(input, weight, bias, wanted, chunk_size, kernel)
        grad = on_huge_pages(input.new_empty(input.shape)) if wanted[0] else None
        for chunk, logits in logit_chunks(input, None, None, chunk_size):
            kernel(chunk, logits)
            if grad is not None:
                grad[chunk] = logits
        return losses, (grad, None, None)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    """The loss, the factor that turns the fp32 sums which follow into its gradients, and those sums."""
    *tensors, softening, reduction, wanted, chunk_size = arguments
    input = tensors[0]
    scale = per_token = _per_token(len(input), reduction)
    if input.dtype == torch.float16:
        # No logit's gradient is above 1 / temperature, so this gives them all of fp16's range.
        scale = torch.finfo(torch.float16).max * Softening(*softening).temperature
    upstream = input.new_full((), scale, dtype=torch.float32).expand(len(input)) if any(wanted) else None
    losses, sums = _run_chunks(tensors, softening, upstream, wanted, chunk_size)
    return reduce_losses(losses, len(input), reduction), losses.new_full((), per_token / scale), *or_empty(sums, input)


def _per_token(tokens: int, reduction: str) -> float:
    return 1 / max(1, tokens) if reduction == "mean" else 1.0


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, _, reduction, wanted, _ = arguments
    loss = tensors[0].new_empty(tensors[0].shape[:1] if reduction == "none" else (), dtype=torch.float32)
    return loss, loss.new_empty(()), *empty_gradients(tensors, wanted, torch.float32)


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.softening, ctx.reduction, ctx.early, ctx.chunk_size = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Otherwise autograd would fill a tensor of the weight's size with zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
    tensors, factor, sums = saved[:6], saved[6], saved[7:]
    tokens, dtype = tensors[0].shape[0], tensors[0].dtype
    grads: Sequence[Tensor | None]
    if upstream is None:
        grads = (None,) * 3
    elif torch.is_grad_enabled():
        arguments = (*tensors, ctx.softening, ctx.reduction)
        grads = reference_gradients(_reference, arguments, [upstream], (*needed, *[False] * 5))[:3]
    elif all(early or not need for early, need in zip(ctx.early, needed, strict=True)):
        grads = [scaled(sums[i], factor * upstream, dtype) if needed[i] else None for i in range(3)]
    else:
        upstream = (upstream * _per_token(tokens, ctx.reduction)).expand(tokens)
        sums = _RECOMPUTE(*tensors, upstream, ctx.softening, list(needed), ctx.chunk_size)
        grads = [sums[i].to(dtype) if needed[i] else None for i in range(3)]
    return *grads, *[None] * 7


def _recompute(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, upstream, softening, wanted, chunk_size = arguments
    sums = _run_chunks(tensors, softening, upstream, wanted, chunk_size)[1]
    return or_empty(sums, tensors[0])


def _fake_recompute(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, _, _, wanted, _ = arguments
    grad_input, *of_head = empty_gradients(tensors, wanted, torch.float32)
    return grad_input.to(tensors[0].dtype) if tensors[1] is None else grad_input, *of_head


_HEADS_SCHEMA = ", ".join(f"Tensor {of}input, Tensor? {of}weight, Tensor? {of}bias" for of in ("", "teacher_"))

_FORWARD = define(
    f"linear_kl_div({_HEADS_SCHEMA}, float[] softening, str reduction, bool[] wanted, int? chunk_size)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    setup_context=_setup_context,
    backward=_backward,
)
_RECOMPUTE = define(
    f"linear_kl_div_backward({_HEADS_SCHEMA}, Tensor grad, float[] softening, bool[] wanted, int? chunk_size)"
    " -> (Tensor, Tensor, Tensor)",
    kernel=_recompute,
    fake=_fake_recompute,
)
