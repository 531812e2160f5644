"""The calls that reduce logits to a number for each token or fewer, done a chunk of tokens at a time.

Each takes the call with views in place of lazy logits, and returns None if it needs their values after all.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy import ops
from speed_strategy.fusion.logits.views import Form, View, by_name
from speed_strategy.ops.core.autocast import autocast_dtype, without_autocast
from speed_strategy.ops.loss.linear_chunks import default_chunk_size

_SIGNATURES: dict[Any, inspect.Signature] = {
    func: inspect.signature(func) for func in (F.cross_entropy, F.nll_loss, F.kl_div)
}


def _loss_arguments(func: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    call = _SIGNATURES[func].bind(None, *args, **kwargs)
    call.apply_defaults()
    refused = any(call.arguments.get(name) is not None for name in ("weight", "size_average", "reduce"))
    return None if refused else call.arguments


def _loss_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return dtype if autocast_dtype(device) is None else torch.float32


def _softening(view: View, prefix: str = "") -> dict[str, Any]:
    return {f"{prefix}temperature": view.temperature, f"{prefix}logit_cap": view.cap}


def _cross_entropy(func: Any, view: View, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    form = Form.LOG_PROBABILITIES if func is F.nll_loss else Form.LOGITS
    given = _loss_arguments(func, args, kwargs)
    if given is None or (view.class_dim, view.form) != (1, form):
        return None
    (rows, weight, bias), target = view.operands(), given["target"]
    if type(target) is not Tensor or (target.dtype, target.shape) != (torch.int64, rows.shape[:-1]):
        return None
    names = given.keys() & {"ignore_index", "reduction", "label_smoothing"}
    options = {name: given[name] for name in names} | _softening(view)
    with without_autocast(rows.device):
        if weight is None:
            loss = ops.cross_entropy(rows, target, **options)
        else:
            loss = ops.linear_cross_entropy(rows, weight, target, bias, **options)
    return loss.to(_loss_dtype(view.meta.dtype, rows.device))


def _log_probs(func: Any, view: View, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    names = ("dim", "index") if func in (Tensor.gather, torch.gather) else ("indices", "dim")
    given, shape, dim = by_name(names, args, kwargs), view.meta.shape, view.class_dim
    index = given.get("index", given.get("indices"))
    if view.form is not Form.LOG_PROBABILITIES or not view.is_class_dim(given.get("dim")):
        return None
    if type(index) is not Tensor or index.shape != (*shape[:dim], 1, *shape[dim + 1 :]):
        return None
    rows, weight, bias = view.operands()
    # Which indices are errors, and which count from the end, depends on the function and on torch's version.
    classes = torch.arange(shape[dim], device=rows.device).view(-1, *[1] * (len(shape) - dim - 1))
    labels = func(classes.expand(shape), *args, **kwargs).squeeze(dim)
    with without_autocast(rows.device):
        log_probs = ops.linear_log_probs(rows, weight, labels, bias, ignore_index=None, **_softening(view))
    # As torch's result is no view, it may be changed in place in any grad mode.
    return log_probs.unsqueeze(dim).to(view.meta.dtype, copy=True)


def _kl_div(func: Any, view: View, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    given = _loss_arguments(func, args, kwargs)
    if given is None or given["reduction"] not in ("sum", "batchmean") or type(teacher := given["target"]) is not View:
        return None
    form = Form.LOG_PROBABILITIES if given["log_target"] else Form.PROBABILITIES
    if (view.form, teacher.form) != (Form.LOG_PROBABILITIES, form):
        return None
    ours, theirs = ((each.meta.shape, each.class_dim, each.rows.device) for each in (view, teacher))
    if ours != theirs or (teacher.requires_grad and torch.is_grad_enabled()):
        return None
    (rows, weight, bias), (teacher_rows, teacher_weight, teacher_bias) = view.operands(), teacher.operands()
    options: dict[str, Any] = _softening(view) | _softening(teacher, "teacher_") | {"reduction": "sum"}
    with without_autocast(rows.device):
        loss = ops.linear_kl_div(rows, weight, teacher_rows, teacher_weight, bias, teacher_bias, **options)
    if given["reduction"] == "batchmean":
        # For an empty batch, torch's loss is NaN and its gradients are zero.
        loss = loss / view.meta.shape[0] if view.meta.shape[0] else loss + torch.nan
    return loss.to(_loss_dtype(torch.promote_types(view.meta.dtype, teacher.meta.dtype), rows.device))


def _argmax(func: Any, view: View, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    # A step or a softmax may round two logits to one value, and the first of them then wins.
    if view.form is not Form.LOGITS:
        return None
    if not view.is_class_dim((given := by_name(("dim", "keepdim"), args, kwargs)).get("dim")):
        return None
    if not view.head:
        return func(view.finished(view.rows.detach()), *args, **kwargs)
    rows, weight, bias = view.detached().operands()
    tokens = rows.reshape(rows.shape[:-1].numel(), rows.shape[-1])
    with without_autocast(rows.device):
        chunks = tokens.split(default_chunk_size(len(tokens), len(weight), rows.device))
        best = torch.cat([view.finished(F.linear(chunk, weight, bias)).argmax(-1) for chunk in chunks])
    best = best.view(rows.shape[:-1])
    return best.unsqueeze(view.class_dim) if given.get("keepdim") else best


USES: dict[Any, Callable[[Any, View, tuple, dict[str, Any]], Tensor | None]] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _cross_entropy),
    **dict.fromkeys((Tensor.gather, torch.gather, Tensor.take_along_dim, torch.take_along_dim), _log_probs),
    **dict.fromkeys((Tensor.argmax, torch.argmax), _argmax),
    F.kl_div: _kl_div,
}
