"""Installs aten.cpp in torch, and gives bodies to the ops that only CUDA has, in terms of other ops."""

import atexit
import ctypes
import functools
import os
import warnings

import torch

from .runtime import library, runs_kernels

_CYCLES_PER_SECOND = 1.7e9
_BODIES = {}


def install():
    # torch counts devices through NVML, so that counting leaves the process free to fork.
    torch.cuda._raw_device_count_nvml = lambda: int(os.environ["SPEED_SIMULATOR_DEVICES"])
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if runs_kernels():
        _replace_kernels()


def _replace_kernels():
    ctypes.CDLL(os.environ["SPEED_SIMULATOR_ATEN"]).simulator_replace_kernels()
    existing = set(torch._C._dispatch_get_all_op_names())
    with warnings.catch_warnings():
        # torch warns when a kernel is overridden.
        warnings.simplefilter("ignore")
        for name, body in _BODIES.items():
            if f"aten::{name}" in existing:
                _registry().impl(name, body, "CUDA")

    torch._C._cuda_sleep = _sleep
    # What is left of convolutions and attention without these and cuDNN is made of ops that the CPU has too.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    atexit.register(library().simulator_finish)


@functools.cache
def _registry():
    """The registrations last as long as this object does."""
    return torch.library.Library("aten", "IMPL")


def _sleep(cycles):
    stream = torch.cuda.current_stream()
    library().simulator_sleep(stream.device.index, stream.cuda_stream, cycles / _CYCLES_PER_SECOND)


def _body(*names):
    def register(function):
        _BODIES.update(dict.fromkeys(names, function))
        return function

    return register


@_body("native_dropout")
def _dropout(input, probability, train):
    """The CPU's kernel takes no generator, and would draw from the CPU's."""
    kept = 1.0 if train is False else 1 - probability
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(kept)
    return input * mask * (1 / kept if kept else 0.0), mask


@_body("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def _product_in(left, right, dtype, out=None):
    return torch.matmul(left.to(dtype), right.to(dtype), out=out)


@_body("addmm.dtype", "addmm.dtype_out")
def _addmm_in(bias, left, right, dtype, **options):
    return torch.addmm(bias.to(dtype), left.to(dtype), right.to(dtype), **options)


@_body("_scaled_mm")
def _scaled_mm(left, right, left_scale, right_scale, bias=None, result_scale=None, out_dtype=None, fast=False):
    """With one scale for each operand. It refuses what cuBLAS would, which the CPU's kernel doesn't."""
    assert left.stride(1) == right.stride(0) == 1, "the first operand must be row-major, and the second column-major"
    assert right.shape[0] % 16 == right.shape[1] % 16 == 0, "the second operand's sizes must be multiples of 16"
    assert torch.float8_e4m3fn in (left.dtype, right.dtype), "two e5m2 matrices can't be multiplied"
    assert all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in (left_scale, right_scale))
    assert bias is None or (bias.dtype == out_dtype and bias.shape == right.shape[1:])
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (left, right, bias) if tensor is not None)
    with torch.autocast("cuda", enabled=False):
        result = left.float() @ right.float() * (left_scale * right_scale)
    return (result if bias is None else result + bias).to(out_dtype)


@_body("histc")
def _histc(input, bins=100, min=0, max=0):
    """The CPU's kernel takes no integers."""
    return torch.histc(input.double(), bins, min, max, out=input.new_empty(bins, dtype=torch.float64)).to(input.dtype)


# SyncBatchNorm's ops. The second dimension has the channels, and statistics are in fp32.


def _all_but_channels(input):
    return [0, *range(2, input.ndim)]


def _for_channels(input, *vectors):
    return [vector.view(-1, *[1] * (input.ndim - 2)) for vector in vectors]


@_body("batch_norm_stats")
def _batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(input.float(), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


@_body("batch_norm_gather_stats_with_counts")
def _batch_norm_gather_stats(input, means, invstds, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    shares = (counts / count).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in (running_mean, mean), (running_var, variance * count / (count - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_body("batch_norm_elemt")
def _batch_norm_elemt(input, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    mean, scale, bias = _for_channels(input, mean, scale, torch.zeros_like(mean) if bias is None else bias)
    return ((input - mean) * scale + bias).to(input.dtype)


@_body("batch_norm_backward_reduce")
def _batch_norm_backward_reduce(grad, input, mean, invstd, weight, *wanted):
    (mean,) = _for_channels(input, mean)
    sum_dy, sum_dy_xmu = (terms.sum(_all_but_channels(input)) for terms in (grad.float(), grad * (input - mean)))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


@_body("batch_norm_backward_elemt")
def _batch_norm_backward_elemt(grad, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    count, scale = counts.sum(), invstd if weight is None else invstd * weight
    mean, offset, slope, scale = _for_channels(input, mean, sum_dy / count, sum_dy_xmu / count * invstd**2, scale)
    return ((grad - offset - (input - mean) * slope) * scale).to(input.dtype)


# The kernels for sequences of several lengths. They refuse what torch's would, and use its formulas for autograd.


def _within_sequences(query, key, value, edges, longest, causal, scale, before=None, after=None):
    """Tensors are [tokens, heads, width]. Too low a `longest` leaves the later tokens unwritten, as on a GPU."""
    assert edges.dtype == torch.int32
    assert edges.is_cuda
    assert all(each.stride(2) == 1 and each.shape[2] % 8 == each.stride(0) % 8 == 0 for each in (query, key, value))
    places = torch.arange(len(query), device=query.device, dtype=torch.int32)
    numbers, distance = (places[:, None] >= edges).sum(1) - 1, places[:, None] - places
    seen = (numbers[:, None] == numbers) & (distance >= (0 if causal else -(longest if after is None else after)))
    seen &= distance <= (longest if before is None else before)
    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    with torch.autocast("cuda", enabled=False):
        scores = torch.einsum("qhw,khw->hqk", query.float(), key) * scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
    return weights.masked_fill((places - edges[numbers] >= longest)[:, None], torch.nan), key, value


def _attended(query, *arguments):
    weights, _, value = _within_sequences(query, *arguments)
    with torch.autocast("cuda", enabled=False):
        return torch.einsum("hqk,khw->qhw", weights, value).to(query.dtype).contiguous()


def _attention_gradients(grad, query, key, value, edges, longest, causal, scale, *window):
    weights, keys, values = _within_sequences(query, key, value, edges, longest, causal, scale, *window)
    with torch.autocast("cuda", enabled=False):
        of_weights = torch.einsum("qhw,khw->hqk", grad.float(), values)
        of_scores = weights * (of_weights - (weights * of_weights).sum(2, keepdim=True)) * scale
        of_query = torch.einsum("hqk,khw->qhw", of_scores, keys)
        shared = (
            torch.einsum("hqk,qhw->khw", of_scores, query.float()),
            torch.einsum("hqk,qhw->khw", weights, grad.float()),
        )
    grads = of_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared)
    return tuple(each.to(query.dtype).contiguous() for each in grads)


@_body("_flash_attention_forward")
def _flash(query, key, value, edges, _, longest, __, dropout, causal, ___, *, scale, **window):
    assert query.dtype.itemsize == 2
    assert query.shape[2] == value.shape[2] <= 256
    assert not dropout, "the simulator's FlashAttention has no dropout"
    sides = window.get("window_size_left"), window.get("window_size_right")
    out = _attended(query, key, value, edges, longest, causal, scale, *sides)
    state = (query.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return out, query.new_empty(query.shape[1::-1], dtype=torch.float32), *state, query.new_empty(0)


@_body("_flash_attention_backward")
def _flash_backward(grad, query, key, value, *arguments, scale, **window):
    _, _, edges, _, longest, _, _, causal, *_ = arguments
    sides = window.get("window_size_left"), window.get("window_size_right")
    return _attention_gradients(grad, query, key, value, edges, longest, causal, scale, *sides)


@_body("_efficient_attention_forward")
def _efficient(query, key, value, _, edges, __, longest, ___, dropout, causal, saves, *, scale):
    assert len(query) == 1
    assert query.shape[2] == key.shape[2], "this kernel shares no heads"
    assert saves
    assert not dropout
    out = _attended(query[0], key[0], value[0], edges, longest, causal, scale)[None]
    log_sums = query.new_empty(len(edges) - 1, query.shape[2], -(-longest // 32) * 32, dtype=torch.float32)
    return out, log_sums, torch.tensor(0), torch.tensor(0), longest, longest


@_body("_efficient_attention_backward")
def _efficient_backward(grad, query, key, value, _, __, edges, ___, longest, *arguments, scale):
    grads = _attention_gradients(grad[0], query[0], key[0], value[0], edges, longest, arguments[-2], scale)
    return *(each[None] for each in grads), None
