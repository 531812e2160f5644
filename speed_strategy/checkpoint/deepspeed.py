"""Turns a DeepSpeed ZeRO checkpoint into a Lightning checkpoint whose tensors are read on demand."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speed_strategy.checkpoint.errors import CheckpointError, parsing
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import with_notes
from speed_strategy.checkpoint.restricted_unpickler import Opaque, fields, load_torch_file, unwrapped
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor

_OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+_mp_rank_00_optim_states\.pt")
_UNSUPPORTED = {
    r"mp_rank_(?!00)\d+|^layer_\d+-model": "tensor or pipeline parallelism",
    r"expert_|expp_rank": "expert parallelism",
    r"^offloaded_tensors$": "NVMe offload, which keeps the optimizer's state in other files",
}

# A flat tensor, and the start and stop of a range of its elements.
_Run = tuple[LazyTensor, int, int]
# What DeepSpeed itself puts in a model file. The rest is the caller's, such as Lightning's loops and callbacks.
_ENGINE_KEYS = {
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names",
    "csr_tensor_module_names", "skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size",
    "ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info",
}  # fmt: skip
# Options of DeepSpeed's own Adam that torch's doesn't have.
_FOREIGN_OPTIONS = ("params", "step", "bias_correction", "adam_w_mode", "param_names")
# The version of Lightning whose format this writes.
_LIGHTNING = "2.6.0"


class _Trained(NamedTuple):
    group: int
    weight: Tensor
    state: dict[str, Any]


@dataclass
class _Files:
    """`models` and `optimizers` are in rank order. Before stage 3 there is one model file."""

    folder: Location
    stage: int
    models: list[dict[str, Any]]
    optimizers: list[dict[str, Any]]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._inner(0)["param_groups"]

    def trained(self) -> dict[str, _Trained]:
        """DeepSpeed gives its optimizer one flat tensor for each group or, at stage 3, for each part of a group."""
        flats = [(index, key) for index, group in enumerate(self.groups) for key in group["params"]]
        shapes, found = self.models[0]["param_shapes"], {}
        for number, ((group, key), members) in enumerate(zip(flats, shapes, strict=True)):
            masters = [unwrapped(each[self._masters_key][number]) for each in self.optimizers]
            states = [self._inner(rank)["state"].get(key, {}) for rank in range(len(masters))]
            for name, spans in self._spans(number, members, [master.numel() for master in masters]).items():

                def cut(parts: Sequence[Any], spans: Any = spans, shape: Any = members[name]) -> Tensor:
                    return _joined([(unwrapped(part), *span) for part, span in zip(parts, spans, strict=True)], shape)

                state = {
                    kind: cut([each[kind] for each in states]) if isinstance(value, Tensor) and value.ndim else value
                    for kind, value in states[0].items()
                }
                if state and (step := state.get("step", self.groups[group].get("step"))) is not None:
                    state["step"] = torch.tensor(float(step))
                found[name] = _Trained(group, cut(masters), state)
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


def _joined(runs: Sequence[_Run], shape: Sequence[int]) -> LazyTensor:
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


def _read_files(folder: Location) -> _Files:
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
    return _Files(folder, stage, [load_torch_file(folder / f"{stem}_model_states.pt") for stem in stems], optimizers)


def _unsupported(folder: Location, feature: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} was saved with {feature}, which can't be imported. DeepSpeed's zero_to_fp32.py may give its weights."
    )


def open_deepspeed(folder: Location, prefix: str, note: Callable[[str], None]) -> dict[str, Any]:
    """`prefix` goes before every weight's name. `note` is called with a message for whatever can't be imported."""
    files = _read_files(folder)
    with parsing(files.folder):
        model, trained = files.models[0], files.trained()

        def rename(name: str) -> str:
            return prefix + name.removeprefix("_forward_module.")  # Lightning's wrapper, before 2.1.

        weights = _weights(files, {name: each.weight for name, each in trained.items()}, note)
        position = {name: index for index, name in enumerate(weights)}
        names = sorted(trained, key=lambda name: (trained[name].group, position[name]))
        groups = [
            _decay_rule(model)
            | {key: value for key, value in group.items() if key not in _FOREIGN_OPTIONS}
            | {"params": [number for number, name in enumerate(names) if trained[name].group == index]}
            for index, group in enumerate(files.groups)
        ]
        state = {number: trained[name].state for number, name in enumerate(names) if trained[name].state}
        checkpoint = {key: value for key, value in model.items() if key not in _ENGINE_KEYS}
        if "loops" not in checkpoint:
            checkpoint |= _progress(model, note)
        checkpoint["state_dict"] = {rename(name): value for name, value in weights.items()}
        checkpoint["optimizer_states"] = [{"state": state, "param_groups": groups}]
        if files.optimizers[0].get("dynamic_loss_scale"):
            checkpoint["MixedPrecision"] = _loss_scale(fields(files.optimizers[0]["loss_scaler"]))
        return with_notes(checkpoint, parameters=[[*map(rename, names)]])


def _weights(files: _Files, masters: dict[str, Tensor], note: Callable[[str], None]) -> dict[str, Any]:
    model = files.models[0]
    full = dict(masters)
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        fragments = [unwrapped(each["frozen_param_fragments"][name]) for each in files.models]
        full[name] = _joined([(fragment, 0, fragment.numel()) for fragment in fragments], shape)
    for alias, name in (model.get("shared_params") or {}).items():
        if name in full:
            full[alias] = full[name]
    weights = {name: unwrapped(value) for name, value in model["module"].items()} | full
    # Stage 3 has an empty tensor in each parameter's place.
    empty = [name for name, value in weights.items() if isinstance(value, Tensor) and value.shape == (0,)]
    if absent := [name for name in empty if files.stage == 3 and name not in {*full, *model["buffer_names"]}]:
        note(f"{files.folder} has no values for {len(absent)} frozen weights, such as {absent[0]}. They are left out.")
    return {name: value for name, value in weights.items() if name not in absent}


def _decay_rule(model: dict[str, Any]) -> dict[str, bool]:
    """The "Adam" of DeepSpeed's configuration is AdamW, unless that says otherwise."""
    config = model.get("ds_config")
    optimizer = (config.get("optimizer") or {}) if isinstance(config, dict) else {}
    if str(optimizer.get("type")).lower() != "adam":
        return {}
    return {"decoupled_weight_decay": optimizer.get("params", {}).get("adam_w_mode", True)}


def _progress(model: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Lightning's loop state for a run that didn't use Lightning. It resumes at the start of an epoch."""
    steps, scheduler = model["global_steps"], model.get("lr_scheduler")
    of_torch = isinstance(scheduler, dict) and "last_epoch" in scheduler
    if scheduler and not of_torch:
        note(f"The scheduler's state is not one of torch's, and is left out. Start your own at step {steps}.")

    def counted(count: int, *events: str) -> dict[str, Any]:
        return {"total": dict.fromkeys(events, count), "current": dict.fromkeys(events, 0)}

    stepped = counted(steps, "ready", "completed")
    fit_loop = {
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": stepped, "zero_grad": counted(steps, "ready", "started", "completed")}
        },
        "epoch_loop.manual_optimization.optim_step_progress": stepped,
    }
    return {
        "epoch": 0,
        "global_step": steps,
        "pytorch-lightning_version": _LIGHTNING,
        "loops": {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}},
        "lr_schedulers": [scheduler] if of_torch else [],
    }


def _loss_scale(scaler: dict[str, Any]) -> dict[str, Any]:
    """The state dict of torch's GradScaler."""
    return {
        "scale": float(scaler["cur_scale"]),
        "growth_factor": float(scaler["scale_factor"]),
        "backoff_factor": 1 / scaler["scale_factor"],
        "growth_interval": scaler["scale_window"],
        "_growth_tracker": (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"],
    }
