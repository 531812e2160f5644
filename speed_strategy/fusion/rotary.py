"""Finds the function of its file that an attention module rotates queries and keys with, and gives it a fused twin."""

import dis
import re
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from speed_strategy import ops
from speed_strategy.fusion.patch import is_plain
from speed_strategy.fusion.probe import NotFusable, agree, normal, observe
from speed_strategy.fusion.sizes import pays
from speed_strategy.ops.core.autocast import autocast_dtype


class _Globals(dict):
    """A few names of its own, over a file's live globals."""

    def __init__(self, live: dict[str, Any], **own: Any) -> None:
        super().__init__({name: value for name, value in live.items() if name.startswith("__")}, **own)
        self._live = live

    def __missing__(self, name: str) -> Any:
        return self._live[name]


def confirmed_rotations(forward: FunctionType) -> dict[str, Callable[..., Any]]:
    """The functions that rotate, by their names in this forward."""
    live = forward.__globals__
    names = [name for name in forward.__code__.co_names if _may_rotate(name, live.get(name))]
    if not names:
        return {}
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(forward)):
        raise NotFusable("its forward assigns to a global")
    probe = [normal(2, 4, 3, 8), normal(2, 2, 3, 8, seed=1), normal(2, 3, 8, seed=2), normal(2, 3, 8, seed=3)]
    for name in names:
        if not agree(observe(live[name], probe), observe(_rotate_halves, probe)):
            raise NotFusable(f"on a probe, {name} doesn't rotate the two halves of each head")
    return {name: live[name] for name in names}


def rotating_globals(live: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Globals in which these names mean the fused op."""
    return _Globals(live, **{name: _fused(live, name) for name in names})


def _may_rotate(name: str, function: Any) -> bool:
    return re.search("rotary|(^|_)rope", name) is not None and callable(function) and not isinstance(function, type)


def _rotate_halves(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def turned(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([-second, first], -1)

    return tuple(heads * cos[:, None] + turned(heads) * sin[:, None] for heads in (query, key))


def _fused(live: dict[str, Any], name: str) -> Callable[..., Any]:
    confirmed = live[name]

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if live[name] is confirmed and len(args) == 4 and not kwargs and all(map(is_plain, args)) and _suit(*args):
            return ops.rotary(*args)
        return live[name](*args, **kwargs)

    return rotate


def _suit(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    shape, key_shape, angles = query.shape, key.shape, cos.shape
    if not pays(query) or len(shape) != 4 or len(key_shape) != 4:
        return False
    batch, _, length, width = shape
    device, dtype, angle_dtype = query.device, query.dtype, cos.dtype
    return (
        device == key.device == cos.device == sin.device
        and key_shape == (batch, key_shape[1], length, width)
        and width % 2 == 0
        and angles == sin.shape
        and angles in ((batch, length, width), (1, length, width))
        and dtype == key.dtype
        and angle_dtype == sin.dtype
        # With fp32 tables the function would return fp32, which autocast then rounds for attention.
        and (dtype == angle_dtype or (angle_dtype == torch.float32 and dtype == autocast_dtype(device)))
    )
