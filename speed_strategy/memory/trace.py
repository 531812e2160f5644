"""Traces a model's forward and backward pass: the bytes that are live, and when each weight is used."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from speed_strategy._compat import fused_sdp_choice, tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import fuse, patch, sizes
from speed_strategy.memory.allocation_tracer import AllocationTracer
from speed_strategy.memory.doubles import doubled, size_of
from speed_strategy.memory.workload import Workload
from speed_strategy.ops.loss.heads import count_classes
from speed_strategy.ops.loss.linear_chunks import (
    Method,
    choose_method,
    class_slices,
    default_chunk_size,
    piece_rows,
    products_reach_fp32,
)
from speed_strategy.ops.loss.log_probs import slice_size
from speed_strategy.ops.products.kernels import attention_dtypes
from speed_strategy.zero.activation_checkpointing import recompute
from speed_strategy.zero.comm.schedule import in_backward
from speed_strategy.zero.offload.activations import (
    ActivationOffload,
    ActivationStore,
    Transfer,
    offloads_activations,
    room_for,
)
from speed_strategy.zero.params.handle import saving_references
from speed_strategy.zero.params.split_parameter import Split, guard, unguard

_SMALL_BUFFER = 2**16


class Untraceable(RuntimeError):
    """The model's code has failed on placeholder tensors."""


class TraceEvent(NamedTuple):
    """The state after one op. `live` counts activations and autograd's gradients, but not the engine's buffers."""

    live: int
    backward: bool
    used: tuple[str, ...] = ()
    # The parameter whose gradient the engine takes now.
    arrived: str | None = None
    # The part of `live` that a CPU's heap would hold, and what has been freed there so far.
    in_heap: int = 0
    freed: int = 0


class Trace(NamedTuple):
    training: list[TraceEvent]
    validation: list[TraceEvent]
    # The weights that were to be split, but that the model reads in fp32.
    restored: set[str]
    # The bytes of activations that a training step offloads.
    offloaded: int = 0


def trace(workload: Workload, config: SpeedConfig, split: Collection[str]) -> Trace:
    """Run the workload's steps on placeholders, with the options that change them, and `split` in 16 bits."""
    if (steps := workload.steps) is None:
        return Trace(_in_order(workload), [], set())
    model, tracer, store = workload.model, AllocationTracer(), _CountingStore(torch.device("cpu"), None)
    offloading = offloads_activations(config, workload.device)
    with (
        _grouped_attention(workload, config),
        _own_random_streams(workload.device),
        torch.inference_mode(False),
        torch.device("cpu"),
        torch.compiler.set_stance("force_eager"),
        doubled(model, partial(_double, tracer)),
    ):
        recorder = _Recorder(tracer, workload, config.param_dtype == "bf16", split)
        for module in model.modules():  # Undo existing fusion, whose state the trace would change.
            patch.remove(module)
            vars(module).pop("_compiled_call_impl", None)
            # Forward hooks may be part of the model, as in pruning. These would only report gradients of zero.
            module._backward_hooks.clear()
            module._backward_pre_hooks.clear()
        recompute(model, config)
        if config.fuse:
            fuse(model)
        try:
            saving = ActivationOffload(store).saving(saving_references()) if offloading else None
            training = recorder.record(partial(steps.training, steps.module), workload.optimizers is not None, saving)
            validation = []
            if steps.validation:
                model.eval()
                validation = recorder.record(partial(steps.validation, steps.module), backward=False)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
            raise Untraceable(f"The model could not be traced on {steps.batch} ({cause}).") from error
    return Trace(training, validation, recorder.restored, store.size)


def _in_order(workload: Workload) -> list[TraceEvent]:
    """Without a batch: no activations, and each weight used once, in the order of the model's parameters."""
    named = list(workload.model.named_parameters())
    events = [TraceEvent(0, False, (name,)) for name, _ in named]
    for name, param in reversed(named) if workload.optimizers is not None else ():
        events.append(
            TraceEvent(size_of(param) * param.requires_grad, True, (name,), name if param.requires_grad else None)
        )
    return events


class _CountingStore(ActivationStore):
    size = 0

    def _page(self, numel: int, dtype: torch.dtype) -> Tensor:
        self.size += room_for(numel) * dtype.itemsize
        return torch.empty(numel, dtype=dtype, device="meta")

    def _start(self, flat: Tensor, pairs: Any, purpose: str) -> Transfer:
        return Transfer(flat)


class _Recorder:
    def __init__(self, tracer: AllocationTracer, workload: Workload, embeds: bool, split: Collection[str]) -> None:
        self.restored: set[str] = set()
        self._tracer, self._workload = tracer, workload
        self._events: list[TraceEvent] = []
        self._halves: dict[str, Tensor] = {}
        self._accumulators = []
        tracer.after_op = self._after_op
        for name, param in workload.model.named_parameters():
            if param.layout != torch.strided:
                continue
            vars(param.untyped_storage())["_speed_name"] = name
            if param.requires_grad:
                self._accumulators.append(node := get_gradient_edge(param).node)
                node.register_prehook(partial(self._arrived, name))
            if name in split:
                full, half = param.data, tracer.like(param, workload.autocast_dtype)
                vars(half.untyped_storage())["_speed_name"] = name
                restore = partial(self._restore, name, param, full)
                take = partial(self._take_half, name)
                guard({param: Split(half, param.device, embeds, take, full.clone, restore)})

    def record(
        self, step: Callable[[], Any], backward: bool, saving: AbstractContextManager | None = None
    ) -> list[TraceEvent]:
        self._events, dtype = [], self._workload.autocast_dtype
        with ExitStack() as stack, torch.set_grad_enabled(backward):
            stack.enter_context(self._tracer)
            if self._workload.device.type == "cuda":
                stack.enter_context(_AsOnGpu())
                stack.enter_context(sizes.as_on_gpu())
            with torch.autocast("cpu", dtype, enabled=dtype is not None), saving or nullcontext():
                outputs = [out for out in tree_leaves(step()) if isinstance(out, Tensor) and out.requires_grad]
                losses = [out for out in outputs if not out.ndim] or [out.sum() for out in outputs]
            del outputs
            if losses:
                # Given tensors, backward would leave the function mode, and so recompute in another way.
                torch.autograd.backward([*map(get_gradient_edge, losses)], [*map(torch.ones_like, losses)])
        return self._events

    def _after_op(self, op: Any, arguments: Sequence[Any]) -> None:
        backward = in_backward()
        # Autograd sums two gradients in place, except while a dispatch mode is active.
        if backward and op is torch.ops.aten.add.Tensor:
            return
        dense = (each for each in arguments if isinstance(each, Tensor) and each.layout == torch.strided)
        used = tuple(name for each in dense if (name := getattr(each.untyped_storage(), "_speed_name", None)))
        live = self._tracer.live + _workspace(op, arguments, self._workload.device)
        self._events.append(TraceEvent(live, backward, used, None, self._tracer.in_heap, self._tracer.freed))

    def _take_half(self, name: str, grad: Tensor) -> bool:
        self._halves[name] = grad if name not in self._halves else self._halves[name].float()
        return True

    def _arrived(self, name: str, _: Any) -> tuple[None]:
        self._events.append(TraceEvent(self._tracer.live, True, (), name, self._tracer.in_heap, self._tracer.freed))
        self._halves.pop(name, None)
        return (None,)

    def _restore(self, name: str, param: nn.Parameter, full: Tensor, _: str) -> None:
        self.restored.add(name)
        unguard(param, full)


class _AsOnGpu(TorchFunctionMode):
    """Imitates the CUDA kernels that save less for backward than the CPU's do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            # With dropout, the CPU keeps all attention weights. A GPU draws them again.
            return func(*args[:4], *(0.0 for _ in args[4:5]), *args[5:], **_without(kwargs, "dropout_p"))
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def _grouped_attention(workload: Workload, config: SpeedConfig) -> AbstractContextManager:
    """With grouped heads, an older torch keeps all scores on a CPU, which neither a GPU nor our own kernel does."""
    query, key = (torch.empty(1, heads, 8, 8, dtype=torch.float32, device="cpu") for heads in (2, 1))
    keeps_scores = fused_sdp_choice(query, key, key, enable_gqa=True) == SDPBackend.MATH.value
    is_ours = config.fuse and (workload.autocast_dtype or torch.float32) in attention_dtypes()
    on_cpu = workload.device.type == "cpu"
    return _Ungrouping(copies=on_cpu) if keeps_scores and (is_ours or not on_cpu) else nullcontext()


class _Ungrouping(TorchFunctionMode):
    def __init__(self, copies: bool) -> None:
        """Our kernel `copies` its arguments to fp32, and its result."""
        super().__init__()
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_grouped = func is F.scaled_dot_product_attention and kwargs.get("enable_gqa")
        if not is_grouped or len(args) < 3 or args[0].ndim != 4:
            return func(*args, **kwargs)
        query, *others = (each.to(torch.float32, copy=True) if self._copies else each for each in args[:3])
        # Views, so that backward keeps the memory of the keys and values, and no more.
        out = func(query, *(each[:, :1].expand(-1, query.shape[1], -1, -1) for each in others), *args[3:], **kwargs)
        return out.to(args[0].dtype, copy=True, memory_format=torch.contiguous_format) if self._copies else out


def _without(options: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != name}


def _workspace(op: Any, arguments: Sequence[Any], device: torch.device) -> int:
    """What an op holds only while it runs. Just the fused head's logits and products are large."""
    name = op.name().removeprefix("speed_strategy::")
    if name.startswith("linear_cross_entropy"):
        rows, weight = [each for each in arguments if isinstance(each, Tensor) and each.ndim == 2][:2]
        dtype = next(each for each in arguments if isinstance(each, torch.dtype))
        return _head_workspace(rows, weight, dtype, arguments, device)
    if name == "linear_log_probs_backward":
        rows, weight = arguments[:2]
        classes = slice_size(len(rows), weight, None, device)
        return len(rows) * classes * rows.itemsize + 4 * (len(rows) + classes) * rows.shape[1]
    if name == "linear_log_probs" or name.startswith("linear_kl_div"):
        heads = [arguments[:2]] if name == "linear_log_probs" else [arguments[:2], arguments[3:5]]
        classes = count_classes(*heads[0])
        return sum(_chunk_tokens(rows, classes, device) * classes * rows.itemsize for rows, _ in heads)
    return 0


def _chunk_tokens(rows: Tensor, classes: int, device: torch.device) -> int:
    return min(len(rows), default_chunk_size(len(rows), classes, device))


def _head_workspace(
    rows: Tensor, weight: Tensor, dtype: torch.dtype, arguments: Sequence[Any], device: torch.device
) -> int:
    tokens, (classes, features) = _chunk_tokens(rows, len(weight), device), weight.shape
    size = tokens * classes * dtype.itemsize
    # To learn whether cuBLAS adds in place, `choose_method` would need the GPU.
    if dtype == torch.float32 or (device.type != "cpu" and products_reach_fp32(device)):
        return size
    if (method := choose_method(device, dtype)) is Method.OURS:
        return size
    if method is Method.WIDEN:
        widened = min(classes, class_slices(classes, device, Method.WIDEN)[0].stop)
        return size + 4 * (tokens * widened + widened * features + tokens * features)
    for_input, for_weight, _ = [each for each in arguments if isinstance(each, bool)][:3]
    product = min(max(tokens * for_input, classes * for_weight), piece_rows(features, device))
    return size + product * features * dtype.itemsize


def _double(tracer: AllocationTracer, tensor: Tensor) -> Tensor:
    """Small buffers keep their values, since they may be indices or switches."""
    if isinstance(tensor, nn.Parameter) or tensor.is_meta or tensor.numel() > _SMALL_BUFFER:
        return tracer.like(tensor)
    return tensor.detach().to("cpu", copy=True)


@contextmanager
def _own_random_streams(device: torch.device) -> Iterator[None]:
    gpus = [device] if device.type == "cuda" and torch.cuda.is_initialized() else []
    pythons, numpys = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)
