"""Turns a DeepSpeed ZeRO checkpoint into a Lightning checkpoint whose tensors are read on demand."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from speed_strategy.checkpoint.deepspeed_files import Files, joined, read_files
from speed_strategy.checkpoint.errors import parsing
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.restricted_unpickler import fields, unwrapped
from speed_strategy.checkpoint.versions import with_notes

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


def open_deepspeed(folder: Location, prefix: str, note: Callable[[str], None]) -> dict[str, Any]:
    """`prefix` goes before every weight's name. `note` is called with a message for whatever can't be imported."""
    files = read_files(folder)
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


def _weights(files: Files, masters: dict[str, Tensor], note: Callable[[str], None]) -> dict[str, Any]:
    model = files.models[0]
    full = dict(masters)
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        fragments = [unwrapped(each["frozen_param_fragments"][name]) for each in files.models]
        full[name] = joined([(fragment, 0, fragment.numel()) for fragment in fragments], shape)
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
