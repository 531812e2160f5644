"""An fp32 master weight, held as the 16-bit weight that the model uses plus a master remainder.

For bf16 the remainder is the master's low 16 bits, so the pair takes no more room than the master. For fp16 it is the
full fp32 master. csrc/common/master.h is the kernels' copy of these rules.
"""

import torch
from torch import Tensor

from speed_strategy.ops.core.tensors import pieces

REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
FROZEN_REMAINDER = torch.int32

_MAGNITUDE = (1 << 31) - 1
_INFINITY = 0x7F80_0000
_NAN = 0x7FC0_0000


def split_master(master: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return new contiguous tensors `(weight, remainder)`, from which `join_master` gives back `master` bit for bit.

    A bf16 weight rounds ties away from zero: rounding them to even can't be undone from 16 more bits.
    """
    if master.dtype != torch.float32 or dtype not in REMAINDER_DTYPES:
        raise TypeError(
            f"Can't split a {master.dtype} master into a {dtype} weight. "
            "Pass a torch.float32 master, and torch.bfloat16 or torch.float16."
        )
    master = master.detach().contiguous()
    if dtype == torch.float16:
        return master.half(), master.clone()

    weight, remainder = torch.empty_like(master, dtype=dtype), torch.empty_like(master, dtype=torch.int16)
    values, high, low = master.view(-1), weight.view(-1).view(torch.int16), remainder.view(-1)
    for piece in pieces(master):
        # Rounding could carry a NaN's payload into the sign bit and leave a zero.
        bits = values[piece].view(torch.int32).masked_fill(values[piece].isnan(), _NAN)
        rounded = (bits + 0x8000) >> 16
        high[piece] = rounded
        low[piece] = bits - (rounded << 16)
    return weight, remainder


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """Return the master as a new contiguous fp32 tensor.

    If the weight was overwritten after the split, the result rounds to its new value.
    """
    is_frozen = remainder.dtype == FROZEN_REMAINDER
    if (REMAINDER_DTYPES.get(weight.dtype) != remainder.dtype and not is_frozen) or weight.shape != remainder.shape:
        raise TypeError(
            f"Can't join a {weight.dtype} weight of shape {tuple(weight.shape)} with a {remainder.dtype} remainder "
            f"of shape {tuple(remainder.shape)}. Pass the pair that split_master returned."
        )
    join = _join_frozen if is_frozen else _join_bf16 if weight.dtype == torch.bfloat16 else _join_fp16
    master = weight.new_empty(weight.shape, dtype=torch.float32)
    values, weights, remainders = master.view(-1), weight.detach().reshape(-1), remainder.detach().reshape(-1)
    for piece in pieces(master):
        values[piece] = join(weights[piece], remainders[piece])
    return master


def split_frozen(exact: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `split_master`, but rounded as autocast does. The remainder is the difference in bits, so it is often zero."""
    weight = exact.to(dtype)
    return weight, exact.view(FROZEN_REMAINDER) - weight.float().view(FROZEN_REMAINDER)


def _join_frozen(weight: Tensor, difference: Tensor) -> Tensor:
    return (weight.float().view(FROZEN_REMAINDER) + difference).view(torch.float32)


def _join_bf16(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.view(torch.int16).int() << 16
    # An old remainder must not take a weight that is now zero or infinite over the edge, into the NaNs.
    at_edge = (bits & _MAGNITUDE) == torch.where(remainder < 0, 0, _INFINITY)
    return (bits + remainder.masked_fill(at_edge, 0)).view(torch.float32)


def _join_fp16(weight: Tensor, master: Tensor) -> Tensor:
    # A master that no longer rounds to its weight is stale: the user has written to the weight.
    return torch.where(master.half().view(torch.int16) == weight.view(torch.int16), master, weight.float())
