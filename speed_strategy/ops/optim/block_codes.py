"""Adam's moments in 8 bits an element. csrc/common/adamw_8bit.h is the kernels' copy of these rules.

Each block of 64 elements, in memory order, has an fp32 scale: its largest magnitude. A value is the scale times the
square of its code's part of the highest code, which spreads the codes over four orders of magnitude. The second moment
is stored as its square root, so that both moments have a gradient's range.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speed_strategy.ops.core.tensors import memory_order
from speed_strategy.ops.optim.rule import Moment

# The engine cuts parameters at multiples of this, so no block has two owners.
BLOCK = 64
MOMENTS = (
    Moment("exp_avg_codes", torch.int8),
    Moment("exp_avg_scales", torch.float32, BLOCK),
    Moment("exp_avg_root_codes", torch.uint8),
    Moment("exp_avg_root_scales", torch.float32, BLOCK),
)
_NAMES = [moment.name for moment in MOMENTS]
_SMALLEST_SCALE = 1e-30


def encode_moments(exp_avg: Tensor, exp_avg_sq: Tensor, dither: float | Tensor = 0.5) -> list[Tensor]:
    """Flat moments as the tensors that `MOMENTS` lists. `dither`, from 0 up to 1, is added before rounding down."""
    m, root = exp_avg.float(), exp_avg_sq.float().sqrt()
    (m_codes, m_scales), (root_codes, root_scales) = _encode(m.abs(), 127, dither), _encode(root, 255, dither)
    # A second moment that was rounded to zero would leave the first divided by eps alone.
    root_codes = torch.maximum(root_codes, (root > 0).float())
    return [m_codes.copysign(m).to(torch.int8), m_scales, root_codes.to(torch.uint8), root_scales]


def decode_moments(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From flat tensors."""
    m_codes, m_scales, root_codes, root_scales = (state[name] for name in _NAMES)
    return {"exp_avg": _decode(m_codes, m_scales, 127), "exp_avg_sq": _decode(root_codes, root_scales, 255).square()}


def recoded(saved: Mapping[str, Any], like: Tensor, coded: bool) -> Mapping[str, Any]:
    """A parameter's saved Adam state, with its moments `coded` in blocks of the memory order of `like`, or in fp32.

    If it is that way already, or has no moments of the parameter's shape, no values are read.
    """
    is_coded = saved.keys() >= set(_NAMES)
    first = saved[_NAMES[0]] if is_coded else saved.get("exp_avg") if "exp_avg_sq" in saved else None
    if first is None or first.shape != like.shape:
        return saved
    if is_coded == coded and not (coded and _order(first) != _order(like)):
        return saved
    state = dict(saved)
    if is_coded:
        flat = {name: _flat(state.pop(name), first) for name in _NAMES}
        if any(flat[moment.name].shape != (moment.numel(like.numel()),) for moment in MOMENTS):
            return saved
        state |= {name: _shaped(value, first) for name, value in decode_moments(flat).items()}
    if coded:
        values = encode_moments(_flat(state.pop("exp_avg"), like), _flat(state.pop("exp_avg_sq"), like))
        state |= {m.name: v if m.block > 1 else _shaped(v, like) for m, v in zip(MOMENTS, values, strict=True)}
    return state


def _encode(magnitudes: Tensor, levels: int, dither: float | Tensor) -> tuple[Tensor, Tensor]:
    blocks = F.pad(magnitudes, (0, -magnitudes.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.amax(dim=1).clamp(min=_SMALLEST_SCALE)
    codes = (levels * (blocks * scales.reciprocal()[:, None]).sqrt() + dither).clamp(max=levels).floor()
    return codes.view(-1)[: magnitudes.numel()], scales


def _decode(codes: Tensor, scales: Tensor, levels: int) -> Tensor:
    units = (scales * (1 / levels**2))[:, None].expand(-1, BLOCK).reshape(-1)
    return codes.float() * codes.float().abs() * units[: codes.numel()]


def _order(tensor: Tensor) -> list[int]:
    return [dim for dim in memory_order(tensor) if tensor.shape[dim] > 1]


def _flat(tensor: Tensor, like: Tensor) -> Tensor:
    return (tensor.permute(memory_order(like)) if tensor.shape == like.shape else tensor).reshape(-1)


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    order = memory_order(like)
    return flat.view([like.shape[dim] for dim in order]).permute([order.index(dim) for dim in range(like.dim())])
