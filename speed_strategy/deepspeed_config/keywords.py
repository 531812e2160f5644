"""The keywords of Lightning's `DeepSpeedStrategy`. Each is written into the config, as that class does."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config.precision import LossScale
from speed_strategy.deepspeed_config.reading import ConfigLike, read_config
from speed_strategy.deepspeed_config.section import AUTO, Source
from speed_strategy.deepspeed_config.translation import Translation, translate

_KEYS = {
    "reduce_bucket_size": "zero_optimization.reduce_bucket_size",
    "cpu_checkpointing": "activation_checkpointing.cpu_checkpointing",
    **{field.name: f"fp16.{field.name}" for field in fields(LossScale)},
}
_DEVICES = {
    "offload_optimizer_device": ("offload_optimizer", "zero_optimization.offload_optimizer"),
    "offload_params_device": ("offload_parameters", "zero_optimization.offload_param"),
}
_TUNING = (
    "remote_device", "params_buffer_count", "params_buffer_size", "max_in_cpu", "optimizer_buffer_count", "block_size",
    "queue_depth", "single_submit", "overlap_events", "thread_count", "pin_memory", "sub_group_size",
    "contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter", "allgather_bucket_size",
    "zero_allow_untested_optimizer", "logging_batch_size_per_gpu", "logging_level", "partition_activations",
    "contiguous_memory_optimization", "synchronize_checkpoint_boundary", "load_full_weights",
)  # fmt: skip
KEYWORDS = (*_KEYS, *_DEVICES, *_TUNING, "zero_optimization", "exclude_frozen_parameters")


def configure(
    options: Mapping[str, Any], config: ConfigLike | None = None, also_valid: Iterable[str] = ()
) -> tuple[SpeedConfig, Translation]:
    """Turn an adapter's keywords and config into options. `also_valid` names its other keywords, for suggestions."""
    options, translation = split(options, config)
    return SpeedConfig.from_options(translation.options(options), [*also_valid, *KEYWORDS]), translation


def split(options: Mapping[str, Any], config: ConfigLike | None) -> tuple[dict[str, Any], Translation]:
    """Our own options, and the translation of the others together with the config."""
    values, source = {}, Source(has_config=config is not None)
    if config is not None:
        read, source.name = read_config(config)
        values = dict(read)
    elif path := os.environ.get("PL_DEEPSPEED_CONFIG_PATH"):
        source.notes.append(f"PL_DEEPSPEED_CONFIG_PATH isn't read: to train by that config, pass config={path!r}")
    own = _without_filled_defaults(options)
    source.ignored += [name for name in _TUNING if name in own]
    for key, (keyword, value) in _take_keys(own).items():
        _write(values, key, value, keyword, source)
    if own.get("exclude_frozen_parameters") and own.setdefault("save_frozen", False):
        raise ValueError("exclude_frozen_parameters=True means save_frozen=False, but that is True. Keep one.")
    return {name: value for name, value in own.items() if name not in KEYWORDS}, translate(values, source)


def _without_filled_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """LightningCLI passes every option, so there a default says nothing against the config."""
    defaults = {field.name: field.default for field in fields(SpeedConfig)}
    if not defaults.keys() <= options.keys():
        return dict(options)
    return {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}


def _take_keys(options: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Each key of a config that the keywords set, with its keyword and value."""
    keys = {key: (name, options[name]) for name, key in _KEYS.items() if name in options}
    if not options.get("zero_optimization", True):
        for name in ("stage", "offload_optimizer", "offload_parameters", "nvme_path"):
            options.pop(name, None)
        return keys | {"zero_optimization.stage": ("zero_optimization=False, as a stage,", 0)}
    if options.keys() & _DEVICES.keys():
        # With these, the folder counts only for a device that is "nvme". The default is Lightning's.
        folder = os.fspath(options.pop("nvme_path", "/local_nvme"))
        for keyword, (switch, section) in _DEVICES.items():
            if options.pop(switch, False):
                keys[f"{section}.device"] = (keyword, device := options.get(keyword, "cpu"))
                keys |= {f"{section}.nvme_path": ("nvme_path", folder)} if device == "nvme" else {}
    return keys


def _write(values: dict[str, Any], key: str, value: Any, keyword: str, source: Source) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(section := values.get(parent) or {}, Mapping):
            raise source.conflict(parent, section, f"{keyword} is {value!r}")
        values[parent] = dict(section)  # The user's dict stays as it is.
        values = values[parent]
    if values.get(name) not in (None, AUTO, value):
        raise source.conflict(key, values[name], f"{keyword} is {value!r}")
    values[name], source.keywords[key] = value, keyword
