"""One block's choice of tokens, and what it does to the block's arguments and result.

A layout has a letter for each axis of a tensor: `b` for the batch, `t` for the tokens and `.` for anything else.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_TABLE = ("t.", "bt.", ".bt.")
# By argument name. A tensor has the layout with as many letters as it has axes.
LAYOUTS: dict[str, tuple[str, ...]] = {
    "attention_mask": ("bt", "btt", "b.tt"),
    "position_ids": ("t", "bt", ".bt"),
    "cache_position": ("t",),
    "position_embeddings": _TABLE,
    "cos": _TABLE,
    "sin": _TABLE,
    "encoder_hidden_states": ("...",),
    "encoder_attention_mask": ("..", "bt.", "b.t."),
}
# Additive masks mark padding with anything from -1e4 down.
_MASKED_BELOW = -1e3
# The attribute of a router's logits that says which of the batch's tokens they are of.
_PLACES = "_speed_kept_places"
# Each family of transformers has a function of this name, which takes one mask for the logits of all layers.
BALANCING_LOSS = "load_balancing_loss_func"


def checked_layouts(given: Mapping[str, str] | None) -> dict[str, tuple[str, ...]]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f'layouts must be a dict such as {{"freqs_cis": "t."}}, but is {given!r}.')
    for name, layout in (given or {}).items():
        if not isinstance(layout, str) or not re.fullmatch(r"[bt.]+", layout) or layout.count("b") > 1:
            raise ValueError(
                f"The layout of {name} is {layout!r}. Give a letter for each axis: b for the batch, once at most, "
                't for the tokens and . for any other, as in "b.tt".'
            )
    return LAYOUTS | {name: (layout,) for name, layout in (given or {}).items()}


def real_tokens(mask: Any, rows: int, length: int) -> Tensor | None:
    """Which positions aren't padding, by transformers' `attention_mask`: those that may attend to themselves."""
    if not isinstance(mask, Tensor) or mask.ndim < 2 or len(mask) != rows or mask.shape[-1] < length:
        return None
    own = mask[..., -length:]
    if mask.ndim == 2:
        return own != 0
    own = own[:, 0] if mask.ndim == 4 else own
    own = own[:, 0] if own.shape[1] == 1 else own.diagonal(dim1=1, dim2=2)
    return own > _MASKED_BELOW if own.is_floating_point() else own != 0


def draw(seed: int, rows: int, length: int, count: int, real: Tensor | None, device: torch.device) -> Tensor:
    """`count` rising positions for each row, uniformly and without replacement. Padding only fills places left over."""
    scores = torch.rand(
        rows, length, generator=torch.Generator(device).manual_seed(seed), device=device, dtype=torch.float32
    )
    if real is not None:
        scores = torch.where(real, scores, scores - 2)
    return scores.topk(count, sorted=False).indices.sort().values


class KeptTokens:
    """`positions` has a row for each sequence of the batch, or one row that all share."""

    def __init__(self, positions: Tensor, rows: int, length: int) -> None:
        self._positions, self._rows, self._length = positions, rows, length
        starts = torch.arange(0, rows * length, length, device=positions.device)
        # Copying rows with `index_select` is several times as fast as copying elements with `gather`.
        self._flat = (positions + starts[:, None]).flatten()

    def take_hidden(self, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, self._flat).unflatten(0, (self._rows, -1))

    def put_hidden(self, hidden: Tensor, result: Tensor) -> Tensor:
        """`hidden`, with `result` at the kept positions."""
        return hidden.to(result.dtype).flatten(0, 1).index_copy(0, self._flat, result.flatten(0, 1)).view(hidden.shape)

    def mark(self, router_logits: Iterable[Tensor]) -> None:
        for logits in router_logits:
            setattr(logits, _PLACES, self._flat)

    def take(self, name: str, layouts: Sequence[str], value: Tensor) -> Tensor:
        layout = layout_of(name, value, layouts)
        if name == "cache_position":
            # Places in the KV cache, which gets the kept tokens one after another.
            return value[: self._positions.shape[1]]
        for axis, letter in enumerate(layout):
            # Keys may start with those of a cache, and a table may be longer than the sequence.
            is_keys = "t" in layout[:axis] or (name, layout) == ("attention_mask", "bt")
            fits = {"b": value.shape[axis] in (1, self._rows), "t": not 1 < value.shape[axis] < self._length}
            if not fits.get(letter, True):
                raise ValueError(
                    f"TokenDropping takes {name} to have the layout {layout!r}, but its shape is {tuple(value.shape)} "
                    f"for {self._rows} sequences of {self._length} tokens. Give its layout in `layouts`."
                )
            if letter == "t" and value.shape[axis] > 1:
                cached = value.shape[axis] - self._length if is_keys else 0
                value = self._take_along(value, axis, layout.find("b"), cached)
        return value

    def _take_along(self, value: Tensor, axis: int, batch_axis: int, cached: int) -> Tensor:
        positions = self._positions.to(value.device)
        if cached:
            prefix = torch.arange(cached, device=value.device).expand(len(positions), -1)
            positions = torch.cat([prefix, positions + cached], 1)
        if len(positions) == 1:
            return value.index_select(axis, positions[0])
        value = value.movedim((batch_axis, axis), (0, 1))
        index = positions.view(*positions.shape, *[1] * (value.ndim - 2)).expand(-1, -1, *value.shape[2:])
        taken = value.expand(self._rows, *value.shape[1:]).gather(1, index)
        return taken.movedim((0, 1), (batch_axis, axis)).contiguous()


def routed_mask(router_logits: Tensor, mask: Tensor) -> Tensor:
    """The batch's padding mask, with an element for each token that this router has seen."""
    places = getattr(router_logits, _PLACES, None)
    return mask.flatten() if places is None else mask.flatten()[places.to(mask.device)]


def adapt_balancing_loss(namespace: dict[str, Any], adapted: bool) -> None:
    """A model finds the function among its module's globals, and has no hook between its layers and that call."""
    function = namespace[BALANCING_LOSS]
    if adapted != (getattr(function, "func", None) is _balancing_loss):
        namespace[BALANCING_LOSS] = partial(_balancing_loss, function) if adapted else function.args[0]


@torch.compiler.disable
def _balancing_loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Shares are taken over all layers together, so it is the loss of one layer that has all their tokens."""
    call = inspect.signature(original).bind(*args, **kwargs)
    name, layers = next(iter(call.arguments.items()))
    mask = call.arguments.get("attention_mask")
    if mask is not None and isinstance(layers, tuple) and any(hasattr(logits, _PLACES) for logits in layers):
        call.arguments[name] = (torch.cat([logits.to(layers[0].device) for logits in layers], -2),)
        call.arguments["attention_mask"] = torch.cat([routed_mask(logits, mask) for logits in layers])[None]
    return original(*call.args, **call.kwargs)


def layout_of(name: str, value: Tensor, layouts: Sequence[str]) -> str:
    for layout in layouts:
        if len(layout) == value.ndim:
            return layout
    raise ValueError(
        f"TokenDropping knows {name} as {' or '.join(map(repr, layouts))}, but its shape is {tuple(value.shape)}. "
        "Give its layout in `layouts`, with a letter for each axis."
    )
