"""The pair of hooks that shows one block a selection of its tokens."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from speed_strategy._compat import current_graph_task_id, is_fwd_grad_enabled, tree_leaves, tree_map_only
from speed_strategy._transformers_compat import attention_implementation, recorded_router_logits
from speed_strategy.data.kept_tokens import KeptTokens, adapt_balancing_loss, draw, layout_of, real_tokens
from speed_strategy.data.packing.transformers_models import PackedMask

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(eq=False)
class MicroBatch:
    """All that decides a micro-batch's choices, so that a recomputation makes them again. Blocks add their counts."""

    count: int
    entropy: tuple[int, ...]
    real: Tensor | None = None
    tokens: int = 0
    dropped: int = 0


def _backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return current_graph_task_id()


def _is_for_gradients() -> bool:
    # Reentrant checkpointing first runs a block inside an autograd.Function, which turns both kinds of gradient off.
    # `no_grad`, as in generate(), leaves the forward kind on.
    in_function = not is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or in_function


class DroppingLayer:
    """Uses hooks, which unlike a replaced forward work with `fuse`, and inside or outside activation checkpointing."""

    # A copy or a pickle of the model gets these defaults, since it must not drop tokens.
    micro_batch: MicroBatch | None = None
    _running: tuple[KeptTokens, Tensor, int] | None = None
    _handles: Sequence[RemovableHandle] = ()
    _namespaces: Sequence[dict[str, Any]] = ()

    def __init__(
        self,
        name: str,
        block: nn.Module,
        number: int,
        layouts: dict[str, tuple[str, ...]],
        namespaces: Sequence[dict[str, Any]],
    ) -> None:
        """`namespaces` are the globals in which the model may look up transformers' balancing loss."""
        _check_attention(name, block)
        self._name, self._number, self._layouts, self._namespaces = name, number, layouts, namespaces
        self._positional, self._declared = _declared_arguments(block)
        self._first = self._positional[0] if self._positional else "argument 0"
        self._sequence_first = layouts.get(self._first, ("b",))[0].startswith("t")
        if getattr(getattr(block, "self_attn", None), "batch_first", True) is False and not self._sequence_first:
            raise ValueError(
                f"{name} takes the tokens first and the batch second. "
                f'Tell TokenDropping so, with layouts={{"{self._first}": "tb."}}.'
            )
        self._recomputed_in = -1
        # Innermost, so that other hooks, such as those behind output_hidden_states, get full-length results.
        self._handles = [
            block.register_forward_pre_hook(self._before, with_kwargs=True),
            block.register_forward_hook(self._after, prepend=True, always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for namespace in self._namespaces:
            adapt_balancing_loss(namespace, False)

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def _before(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        return self._drop(args, kwargs) if self.micro_batch is not None and block.training else None

    def _after(self, block: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        return self._restore(result) if self.micro_batch is not None and block.training else None

    @torch.compiler.disable
    def _drop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        batch = self.micro_batch
        if batch is None or not _is_for_gradients():
            return None
        names = [*self._positional, *(f"argument {place}" for place in range(len(self._positional), len(args)))]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        first = self._first
        hidden = arguments.pop(first, None)
        if not isinstance(hidden, Tensor) or hidden.ndim < 3:
            found = f"has the shape {tuple(hidden.shape)}" if isinstance(hidden, Tensor) else "is no tensor"
            raise ValueError(
                f"TokenDropping needs blocks that take (batch, tokens, width) first, but {first} of {self._name} "
                f"{found}. Name the module that holds the transformer's blocks in `blocks`."
            )
        self._watch_recomputation(batch, hidden)
        hidden = self._swapped(hidden)
        rows, length = hidden.shape[:2]
        if _backward_pass() < 0:
            batch.tokens += rows * length
            batch.dropped += rows * max(length - batch.count, 0)
        if batch.count >= length or rows == 0:
            return None

        arguments = {name: each.dense() if isinstance(each, PackedMask) else each for name, each in arguments.items()}
        following = {name: value for name, value in arguments.items() if self._follows(name, value, length)}
        layouts = [
            layout_of(name, tensor, self._layouts[name])
            for name, value in following.items()
            for tensor in _tensors(value)
            if name != "cache_position"
        ]
        # A block that is given one table or mask for all sequences can't take one for each.
        shared = any("t" in layout and "b" not in layout for layout in layouts)
        mask = arguments.get("attention_mask") if batch.real is None else batch.real
        real = None if shared else real_tokens(mask, rows, length)
        seed = int(np.random.SeedSequence([*batch.entropy, self._number]).generate_state(1, np.uint64)[0])
        kept = KeptTokens(draw(seed, 1 if shared else rows, length, batch.count, real, hidden.device), rows, length)
        for name, value in following.items():
            arguments[name] = tree_map_only(Tensor, partial(kept.take, name, self._layouts[name]), value)
        arguments[first] = self._swapped(kept.take_hidden(hidden))
        self._running = kept, hidden, len(recorded_router_logits())
        return tuple(arguments[name] for name in names[: len(args)]), {name: arguments[name] for name in kwargs}

    def _swapped(self, hidden: Tensor) -> Tensor:
        return hidden.transpose(0, 1) if self._sequence_first else hidden

    def _follows(self, name: str, value: Any, length: int) -> bool:
        if name in self._layouts:
            return True
        # transformers hands every block the keywords that the model didn't know, such as shift_labels.
        is_read = self._declared is None or name in self._declared or name.startswith("argument ")
        for tensor in _tensors(value):
            if is_read and length in tensor.shape:
                raise ValueError(
                    f"TokenDropping doesn't know whether {name} of {self._name}, with the shape {tuple(tensor.shape)}, "
                    f"has to follow the kept tokens. Give its layout, as in layouts={{{name!r}: "
                    f"{''.join('t' if size == length else '.' for size in tensor.shape)!r}}}: b marks the batch axis, "
                    "t the tokens and . any other."
                )
        return False

    def _watch_recomputation(self, batch: MicroBatch, hidden: Tensor) -> None:
        """A block that is recomputed after the next micro-batch has begun would choose that one's tokens."""

        def check(gradient: Tensor) -> None:
            if self.micro_batch is not batch and self._recomputed_in == _backward_pass():
                raise RuntimeError(
                    f"{self._name} was recomputed for an earlier batch, whose kept tokens TokenDropping no longer has. "
                    "Run each batch's backward before the next batch, or turn activation checkpointing off."
                )

        if _backward_pass() >= 0:
            self._recomputed_in = _backward_pass()
        elif hidden.grad_fn is not None:
            hidden.register_hook(check)

    @torch.compiler.disable
    def _restore(self, result: Any) -> Any:
        running, self._running = self._running, None
        # With no result the block has raised, which is also how checkpointing stops a recomputation early.
        if running is None or result is None:
            return None
        is_sequence = type(result) in (tuple, list)
        selection = result[0] if is_sequence else result
        kept, hidden, earlier = running
        if router_logits := recorded_router_logits()[earlier:]:
            kept.mark(router_logits)
            for namespace in self._namespaces:
                adapt_balancing_loss(namespace, True)
        if not isinstance(selection, Tensor) or selection.shape[2:] != hidden.shape[2:]:
            raise ValueError(
                f"Dropped tokens can't pass {self._name} unchanged, since its result isn't a tensor with the shape "
                "of its input, or a tuple that starts with one. Leave it out of TokenDropping's `layers`."
            )
        full = self._swapped(kept.put_hidden(hidden, self._swapped(selection)))
        return type(result)([full, *result[1:]]) if is_sequence else full


def remove_left_over(block: nn.Module) -> None:
    """Remove the hooks of a fit that failed, which would drop tokens a second time."""
    for hook in list(block._forward_pre_hooks.values()):
        if isinstance(layer := getattr(hook, "__self__", None), DroppingLayer):
            layer.remove()


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _declared_arguments(block: nn.Module) -> tuple[list[str], set[str] | None]:
    """The names of the block's positional arguments, and of all that it declares: None if it declares none."""
    parameters = list(inspect.signature(type(block).forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and len(children := list(block.children())) == 1:
        # A wrapper that checkpoints, shards or compiles the real block.
        return _declared_arguments(children[0])
    return [p.name for p in named if p.kind in _POSITIONAL], {p.name for p in named} or None


def _check_attention(name: str, block: nn.Module) -> None:
    """Flash attention finds documents and windows by counting tokens, so it would be silently wrong on a selection."""
    for module in block.modules():
        kind = attention_implementation(module)
        if isinstance(kind, str) and kind not in ("sdpa", "eager"):
            raise ValueError(
                f"TokenDropping can't make the masks of {kind} follow the kept tokens in {name}. "
                'Load the model with attn_implementation="sdpa".'
            )
