"""Finds a DeepSpeed checkpoint's files, and each parameter in their flat partitions."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError, parsing
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.restricted_unpickler import Opaque, load_torch_file, unwrapped
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor

_OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+_mp_rank_00_optim_states\.pt")
_UNSUPPORTED = {
    r"mp_rank_(?!00)\d+|^layer_\d+-model": "tensor or pipeline parallelism",
    r"expert_|expp_rank": "expert parallelism",
    r"^offloaded_tensors$": "NVMe offload, which keeps the optimizer's state in other files",
}

# A flat tensor, and the start and stop of a range of its elements.
Run = tuple[LazyTensor, int, int]


class Trained(NamedTuple):
    group: int
    weight: Tensor
    state: dict[str, Any]


@dataclass
class Files:
    """`models` and `optimizers` are in rank order. Before stage 3 there is one model file."""

    folder: Location
    stage: int
    models: list[dict[str, Any]]
    optimizers: list[dict[str, Any]]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._inner(0)["param_groups"]

    def trained(self) -> dict[str, Trained]:
        """DeepSpeed gives its optimizer one flat tensor for each group or, at stage 3, for each part of a group."""
        flats = [(index, key) for index, group in enumerate(self.groups) for key in group["params"]]
        shapes, found = self.models[0]["param_shapes"], {}
        for number, ((group, key), members) in enumerate(zip(flats, shapes, strict=True)):
            masters = [unwrapped(each[self._masters_key][number]) for each in self.optimizers]
            states = [self._inner(rank)["state"].get(key, {}) for rank in range(len(masters))]
            for name, spans in self._spans(number, members, [master.numel() for master in masters]).items():

                def cut(parts: Sequence[Any], spans: Any = spans, shape: Any = members[name]) -> Tensor:
                    return joined([(unwrapped(part), *span) for part, span in zip(parts, spans, strict=True)], shape)

                state = {
                    kind: cut([each[kind] for each in states]) if isinstance(value, Tensor) and value.ndim else value
                    for kind, value in states[0].items()
                }
                if state and (step := state.get("step", self.groups[group].get("step"))) is not None:
                    state["step"] = torch.tensor(float(step))
                found[name] = Trained(group, cut(masters), state)
        return found

    @property
    def _masters_key(self) -> str:
        return "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"

    def _inner(self, rank: int) -> dict[str, Any]:
        inner = self.optimizers[rank]["optimizer_state_dict" if self.stage == 3 else "base_optimizer_state"]
        if not isinstance(inner, dict):
            raise _unsupported(self.folder, "elastic_checkpoint")
        return inner

    def _spans(self, number: int, shapes: dict[str, Any], sizes: list[int]) -> dict[str, list[tuple[int, int]]]:
        """For each parameter, its elements in each rank's partition."""
        spans, start = {}, 0
        paddings = (self.optimizers[0].get("param_alignment_paddings") or {number: [0] * len(shapes)})[number]
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            size = math.prod(shape)
            if self.stage == 3:  # Each parameter is cut into equal parts.
                size = -(-size // len(sizes))
                spans[name] = [(start, start + size)] * len(sizes)
            else:  # The parameters are concatenated, and the result is cut into partitions.
                ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
                spans[name] = [(max(start - low, 0), min(start + size, high) - low) for low, high in ends]
            start += size + padding
        return spans


def joined(runs: Sequence[Run], shape: Sequence[int]) -> LazyTensor:
    """Concatenate the ranges into a lazy tensor of this shape. Elements beyond it are padding."""
    like = torch.empty(shape, dtype=runs[0][0].dtype, device="meta")
    runs = [run for run in runs if run[2] > run[1]]
    if sum(stop - start for _, start, stop in runs) < like.numel() or any(run[2] > run[0].numel() for run in runs):
        raise ValueError(f"its partitions are too short for a parameter of shape {tuple(shape)}")

    def read(start: int, stop: int) -> Tensor:
        parts, at = [], 0
        for tensor, low, high in runs:
            if max(start, at) < min(stop, at + high - low):
                parts.append(tensor.span(low + max(start - at, 0), min(low + stop - at, high)))
            at += high - low
        return torch.cat(parts)

    return LazyTensor(like, read)


def read_files(folder: Location) -> Files:
    """`folder` is what `save_checkpoint` was given, or one step's folder in it."""
    if not folder.is_folder():
        raise CheckpointError(f"{folder} is not a folder. Give the one that DeepSpeed saved to.")
    if (latest := folder / "latest").exists():
        with parsing(latest), latest.open() as file:
            folder /= file.read(4096).decode("utf-8-sig").strip()
        if not folder.is_folder():
            raise CheckpointError(f"{folder} is missing, though {latest} names it. Give another step's folder.")
    names = sorted(folder.sizes())
    for pattern, feature in _UNSUPPORTED.items():
        if any(re.search(pattern, name) for name in names):
            raise _unsupported(folder, feature)
    if not (matches := [match for name in names if (match := _OPTIMIZER_FILE.fullmatch(name))]):
        raise CheckpointError(
            f"{folder} holds no checkpoint of ZeRO stage 1, 2 or 3: it has neither `latest` nor files named "
            "zero_pp_rank_*_optim_states.pt."
        )

    def optimizer(rank: int) -> dict[str, Any]:
        with parsing(file := folder / f"{matches[0][1]}{rank}_mp_rank_00_optim_states.pt"):
            return load_torch_file(file)["optimizer_state_dict"]

    first = optimizer(0)
    with parsing(folder):
        stage, counts = first.get("zero_stage", 1), first["partition_count"]
        stage = stage.args[0] if isinstance(stage, Opaque) else stage  # An enum.
        counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) > 1 or "ds_zero_partition_groups" in first:
        raise _unsupported(folder, "expert parallelism")
    ranks = range(counts.pop())
    optimizers = [first, *map(optimizer, ranks[1:])]
    stems = (f"zero_pp_rank_{rank}_mp_rank_00" for rank in ranks) if stage == 3 else ["mp_rank_00"]
    return Files(folder, stage, [load_torch_file(folder / f"{stem}_model_states.pt") for stem in stems], optimizers)


def _unsupported(folder: Location, feature: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} was saved with {feature}, which can't be imported. DeepSpeed's zero_to_fp32.py may give its weights."
    )
