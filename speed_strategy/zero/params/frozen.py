"""Holds frozen fp32 weights in 16 bits on the device, as autocast would round them, and their exact values elsewhere.

Each rank does so on its own. So ranks need not agree on what they have restored, and a failed run loses nothing.
"""

import functools
import tempfile
from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor, nn

from speed_strategy._compat import DisableTorchFunctionSubclass
from speed_strategy.config import SpeedConfig
from speed_strategy.zero.layout import Layout, ParamInfo, can_leave_its_storage
from speed_strategy.zero.offload.placement import HOST, Disk, Held, Memory, load, store
from speed_strategy.zero.params.replicated import QUIET_STEPS, note_staying_in_fp32
from speed_strategy.zero.params.split_parameter import Split, guard, unguard


class FrozenSplit:
    """One weight. A use that needs its exact values restores it, and it is split again before the next step."""

    def __init__(self, name: str, param: nn.Parameter, owner: "FrozenSplits", is_looked_up: bool) -> None:
        self.info = ParamInfo(name, param, Layout([param.numel()], 1), 0, 0, owner.device)
        self.info.count_references()
        self._is_looked_up = is_looked_up
        self._owner = owner
        # The 16-bit weight, and the exact values if those are others. One attribute, since other threads read it.
        self._held: tuple[Tensor, Held | None] | None = None
        # It keeps its place in a file, which a forked DataLoader worker may still read.
        self._spare: Held | None = None
        self._restored_at = -2 * QUIET_STEPS
        # The use that has restored it twice within a few steps, if one has.
        self._needed_by: str | None = None

    @property
    def is_split(self) -> bool:
        return self._held is not None

    def split(self, values: Tensor | None = None) -> bool:
        """Take the parameter's values, or these. Returns False if it has to stay an ordinary parameter."""
        info, owner = self.info, self._owner
        with torch.inference_mode(False):
            exact = info.flatten(info.param.data if values is None else values).to(owner.device, torch.float32)
            half, spare = exact.to(owner.dtype), None
            # Most published models were saved in 16 bits, so that there is nothing more to keep.
            if not (lossless := _same_bits(half, exact)):
                if self._is_looked_up and not owner.embeds:
                    return False
                other = exact.to(torch.float16 if owner.dtype == torch.bfloat16 else torch.bfloat16)
                rest = other if _same_bits(other, exact) else exact
                if self._spare is None or self._spare.dtype != rest.dtype:
                    self._spare = owner.off_device(info.numel, rest.dtype)
                if (spare := self._spare) is None:
                    return False
                store(spare, rest)
                del other, rest
            del exact
            read = functools.partial(self.read, owner.device)
            split = Split(
                info.unflatten(half), owner.device, owner.embeds, _no_taker, read, self._restore, lossless=lossless
            )
        self._held = half, spare
        if values is not None:
            vars(info.param)["_split"] = split
        elif not guard({info.param: split}, allowed=lambda: not info.is_in_use()):
            self._held = None
        return self.is_split

    def read(self, device: torch.device) -> Tensor:
        """A copy of the exact weight."""
        with torch.inference_mode(False):
            if (held := self._held) is None:
                return self.info.param.data.to(device, copy=True)
            flat = held[0] if held[1] is None else load(held[1], HOST)
            return self.info.unflatten(flat.to(device, torch.float32, copy=True)).data

    def write(self, values: Tensor) -> None:
        """As `copy_`, but the weight stays split if it can."""
        if not (self.is_split and self.split(values)):
            self.info.param.data.copy_(values)

    def release(self, device: torch.device) -> None:
        if self.is_split:
            unguard(self.info.param, self.read(device))
            self._held = None

    def split_again(self) -> bool:
        """Returns False once the weight is to stay in fp32."""
        param, info = self.info.param, self.info
        if self._needed_by is not None:
            note_staying_in_fp32(f"{info.name}, by {self._needed_by}")
            self._spare = None
            return False
        if type(param) is not nn.Parameter or param.requires_grad or info.is_in_use():
            return True
        unchanged = (param.shape, param.dtype, param.device) == (info.shape, info.dtype, info.device)
        return unchanged and self.split()

    def _restore(self, use: str) -> None:
        self.release(self._owner.device)
        self._needed_by = use if self._owner.steps - self._restored_at < QUIET_STEPS else None
        self._restored_at = self._owner.steps
        self._owner.restored.add(self)


class FrozenSplits:
    """The frozen weights of a run that aren't sharded. They outlast its partitions."""

    def __init__(self, config: SpeedConfig, device: torch.device, dtype: torch.dtype | None, ranks: int) -> None:
        self.device, self.dtype, self.embeds = device, dtype, config.param_dtype == "bf16"
        self.weights: list[FrozenSplit] = []
        self.restored: set[FrozenSplit] = set()
        self.steps = -1
        self._folder, self._ranks, self._room = config.nvme_path, ranks, 0
        self._uses_file = config.nvme_path is not None or device == HOST
        self._disk: Disk | None = None

    def start(self, named: dict[str, nn.Parameter], looked_up: Collection[nn.Parameter]) -> None:
        """The parameters may still be on the host. Those that can't be split are moved to the device."""
        # All ranks may share the disk, and as much again is left to checkpoints.
        self._room = 2 * self._ranks * sum(param.nbytes for param in named.values())
        for name, param in named.items():
            weight = FrozenSplit(name, param, self, param in looked_up)
            if can_leave_its_storage(param) and weight.split():
                self.weights.append(weight)
            elif param.device != self.device:
                param.data = param.data.to(self.device)

    def split_now(self) -> list[FrozenSplit]:
        return [weight for weight in self.weights if weight.is_split]

    def off_device(self, numel: int, dtype: torch.dtype) -> Held | None:
        """Room for values that only a checkpoint needs. For a CPU that is a file, and None if the disk is too full."""
        if not self._uses_file:
            return Memory(HOST).zeros(numel, dtype)
        with suppress(OSError):
            self._disk = self._disk or Disk(self._folder or tempfile.gettempdir(), self._room)
            return self._disk.zeros(numel, dtype)
        return None

    def keep_remainder(self, remainder: Tensor) -> Held:
        """A shard's remainder, from stage 3. It stays on the host unless a file would save memory."""
        saves = self._uses_file and (self._folder is not None or remainder.any())
        if not saves or (held := self.off_device(remainder.numel(), remainder.dtype)) is None:
            return remainder
        store(held, remainder)
        return held

    def before_forward(self, steps: int) -> None:
        """Split what user code has restored, unless backward may still repeat a forward pass that saw it so."""
        if steps == self.steps:
            return
        self.steps = steps
        for weight in list(self.restored):
            if not weight.split_again() or weight.is_split:
                self.restored.discard(weight)

    def release_trained(self) -> None:
        """Leave the weights that have been unfrozen to the next partition."""
        with DisableTorchFunctionSubclass():
            trained = {w for w in self.weights if w.info.param.requires_grad or w.info.param.grad is not None}
        for weight in trained:
            weight.release(self.device)
        self.weights = [weight for weight in self.weights if weight not in trained]
        self.restored -= trained

    def release(self) -> None:
        """Leave ordinary parameters, on the host."""
        self.restored.clear()
        while self.weights:
            self.weights.pop().release(HOST)


def _same_bits(narrow: Tensor, exact: Tensor) -> bool:
    return torch.equal(narrow.float().view(torch.int32), exact.view(torch.int32))


def _no_taker(grad: Tensor) -> bool:
    """A weight that has just been unfrozen gets its gradient from autograd."""
    return False
