"""Leaves frozen weights out of a checkpoint, where building the model again gives them back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.state_dict.lazy_tensor import BLOCK, blocks
from speed_strategy.zero.state_dict.sharded import checksum, holds_first_replica, is_replicated, weight_piece

Gather = Callable[[Any], list[Any]]
_Checksum = Callable[[Iterable[Tensor]], int]


class FrozenWeights:
    """Tracks which of a model's frozen weights still have the values that it was built with.

    `requires_grad` isn't enough: an averaged copy, or a layer that was frozen during training, has other values.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._as_built: dict[str, int] | None = None
        self._overwritten: set[str] = set()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the loading of a checkpoint before the first `start`, to note which weights it overwrites."""
        before = _local_checksums(dict(self.model.named_parameters())) if self._as_built is None else {}
        yield
        after = _local_checksums({name: param for name, param in self.model.named_parameters() if name in before})
        self._overwritten |= {name for name, bits in after.items() if bits != before[name]}

    def start(self, engine: Engine, gather: Gather) -> None:
        """Record the checksums of the weights as built, once. All ranks call this together."""
        if self._as_built is None:
            overwritten = gather(self._overwritten)[0]
            names = [name for name, _ in self.model.named_parameters() if name not in overwritten]
            self._as_built = checksums(self.model, names, engine, gather)

    def unchanged(self, engine: Engine | None, gather: Gather) -> dict[str, int]:
        """The checksums of the weights to leave out. All ranks call this together."""
        as_built = self._as_built or {}
        names = [name for name, param in self.model.named_parameters() if not param.requires_grad and name in as_built]
        now = checksums(self.model, gather(names)[0], engine, gather)
        return {name: bits for name, bits in now.items() if bits == as_built[name]}


@contextmanager
def hidden(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Leave these parameters out of the state dicts that are made in the block."""
    params = dict(model.named_parameters())
    with substituted(model, {params[name]: None for name in names if name in params}):
        yield


def aliases(model: nn.Module, names: Iterable[str]) -> set[str]:
    """The given names, and all other names that the same parameters have through tying."""
    params = dict(model.named_parameters(remove_duplicate=False))
    meant = {params[name] for name in names if name in params}
    return {name for name, param in params.items() if param in meant}


def excuse(model: nn.Module, names: set[str]) -> RemovableHandle:
    """Keep `load_state_dict` from reporting these names as missing, until the handle is removed."""
    # No closure: a DataLoader's workers may be sent the model meanwhile.
    return model.register_load_state_dict_post_hook(partial(_forget, names))


def _forget(names: set[str], _: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if key not in names]


def require_same_base(model: nn.Module, left_out: Mapping[str, int], engine: Engine, gather: Gather) -> None:
    """Raise unless the model has the weights that a checkpoint left out. All ranks call this together."""
    found = checksums(model, list(left_out), engine, gather)
    if unlike := [name for name in found if found[name] != left_out[name]]:
        # The run may have held the same values in bf16, as some versions of transformers dequantize a base to that.
        found |= checksums(model, unlike, engine, gather, _checksum_in_bf16)
    for name in (name for name in left_out if found.get(name) != left_out[name]):
        raise CheckpointError(
            f"The checkpoint leaves out the frozen weight {name}, and this model "
            f"{'has other values there' if name in found else 'has no such weight'}. Build the model from the same "
            "base weights and in the same precision, or set strict_loading = False on the module."
        )


def _checksum_in_bf16(parts: Iterable[Tensor]) -> int:
    def narrowed(part: Tensor) -> Tensor:
        return part.bfloat16() if part.dtype == torch.float32 and part.bfloat16().float().equal(part) else part

    return checksum(map(narrowed, parts))


def checksums(
    model: nn.Module, names: list[str], engine: Engine | None, gather: Gather, total: _Checksum = checksum
) -> dict[str, int]:
    """The sum of each weight's bits, which doesn't depend on sharding. For an unsharded weight, rank 0's counts."""
    params = dict(model.named_parameters())
    params = {name: params[name] for name in names if name in params}
    parts: dict[str, int] = {}
    for bucket in engine.partition.all_buckets if engine else ():
        assert engine is not None
        for info in (info for info in bucket.infos if info.name in params and not is_replicated(bucket)):
            del params[info.name]
            parts[info.name] = 0
            if holds_first_replica(engine.ranks) and (piece := weight_piece(bucket, info)) is not None:
                end = piece.start + len(piece)
                parts[info.name] = total(piece.read(at, min(at + BLOCK, end)) for at in range(piece.start, end, BLOCK))
    split = {each.info.param: each for each in engine.partition.frozen.split_now()} if engine else {}
    local = _local_checksums(params, total)
    for name, weight in ((name, split[param]) for name, param in params.items() if param in split):
        local[name] = total(blocks(weight.read(weight.info.device)))
    everyone = gather((parts, local))
    return {name: sum(theirs[name] for theirs, _ in everyone) % 2**62 for name in parts} | everyone[0][1]


def _local_checksums(params: Mapping[str, Tensor], total: _Checksum = checksum) -> dict[str, int]:
    plain = {name: p for name, p in params.items() if type(p) is nn.Parameter and p.layout == torch.strided}
    return {name: total(blocks(param.data)) for name, param in plain.items() if not param.is_meta}
