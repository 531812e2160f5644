"""What the shared update loop needs to know of an optimizer: its options, its state and its arithmetic."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from speed_strategy.ops.backend import Op
from speed_strategy.ops.optim.master_weights import REMAINDER_DTYPES

# The key of a 16-bit weight's master remainder in an optimizer's state.
REMAINDER_KEYS = {torch.bfloat16: "master_remainder", torch.float16: "master_weight"}


class Moment(NamedTuple):
    """An array of state, with a value for each `block` elements of its parameter."""

    name: str
    dtype: torch.dtype
    block: int = 1
    initial: float = 0.0

    def numel(self, elements: int) -> int:
        return -(-elements // self.block)

    def span(self, elements: slice) -> slice:
        """The values for these elements, which start at a block's edge."""
        return slice(elements.start // self.block, self.numel(elements.stop))


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One parameter group's options. csrc/common/update.h describes the kernels' side."""

    lr: float
    weight_decay: float
    decoupled: bool
    maximize: bool
    # What decoupled decay multiplies `weight_decay` by, if that isn't `lr`.
    decay_rate: float | None = None

    # The 0-dim fp32 tensors that the kernel takes for each entry. It advances the one called "step".
    scalars: ClassVar[tuple[str, ...]] = ()

    @property
    def op(self) -> Op:
        raise NotImplementedError

    def moments(self, dtype: torch.dtype) -> Sequence[Moment]:
        """The arrays that the kernel takes, if floating-point ones are of this dtype."""
        raise NotImplementedError

    def pack(self, grad_limit: float) -> ctypes.Structure:
        """The rule's Options in csrc/common."""
        raise NotImplementedError

    def reference(self, w: Tensor, g: Tensor, state: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The new weight and moments in plain torch. The step count has advanced, and `g` includes coupled decay."""
        raise NotImplementedError

    @property
    def keep(self) -> float:
        """The part of a weight that decoupled decay leaves."""
        rate = self.lr if self.decay_rate is None else self.decay_rate
        return 1 - rate * self.weight_decay if self.decoupled else 1

    @property
    def l2(self) -> float:
        """The part of a weight that is added to its gradient."""
        return 0 if self.decoupled else self.weight_decay

    def shared_options(self, grad_limit: float) -> dict[str, float]:
        return {"keep": self.keep, "l2": self.l2, "grad_sign": -1 if self.maximize else 1, "grad_limit": grad_limit}

    def arrays(self, dtype: torch.dtype, masters: bool) -> Sequence[Moment]:
        """The state for a parameter of this dtype, but for its step count. torch's optimizers keep no `masters`."""
        if not masters or dtype not in REMAINDER_KEYS:
            return self.moments(dtype)
        # Zeros stand for a master equal to the weight, in both formats: see join_master.
        return (*self.moments(torch.float32), Moment(REMAINDER_KEYS[dtype], REMAINDER_DTYPES[dtype]))

    def converted(self, saved: Mapping[str, Any], like: Tensor) -> Mapping[str, Any]:
        """The unsharded saved state of a parameter laid out as `like`, in this rule's form if it has another."""
        return saved

    def applicable(self, saved: Mapping[str, Any], dtype: torch.dtype, masters: bool) -> dict[str, Any]:
        """The part of a parameter's saved state that this rule resumes from. No tensor's values are read."""
        found = {
            name: value for name, value in saved.items() if value is not None and name not in REMAINDER_KEYS.values()
        }
        names = ["step"] * ("step" in self.scalars) + [moment.name for moment in self.moments(dtype)]
        if found and not found.keys() >= set(names):
            raise ValueError(
                f"The state of a parameter has the keys {sorted(found)}, but this optimizer needs {names}. "
                "Load a state dict that an optimizer of the same kind wrote."
            )
        kept = {name: found[name] for name in names if found}
        # torch's optimizers cast a master remainder that they load, which makes it meaningless.
        if masters and (key := REMAINDER_KEYS.get(dtype, "")) in saved and saved[key].dtype == REMAINDER_DTYPES[dtype]:
            kept[key] = saved[key]
        return kept


def pack(doubles: Mapping[str, float], floats: Mapping[str, float]) -> ctypes.Structure:
    """A C struct of these fields, in this order."""
    return _structure(tuple(doubles), tuple(floats))(*doubles.values(), *floats.values())


@functools.cache
def _structure(doubles: tuple[str, ...], floats: tuple[str, ...]) -> type[ctypes.Structure]:
    fields = [*((name, ctypes.c_double) for name in doubles), *((name, ctypes.c_float) for name in floats)]
    return type("Options", (ctypes.Structure,), {"_fields_": fields})
