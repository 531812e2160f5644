"""The sections `zero_optimization` and `activation_checkpointing`, as options of `SpeedConfig`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from speed_strategy.deepspeed_config.section import Section

_STAGE_3_TUNING = (
    "prefetch_bucket_size", "model_persistence_threshold", "max_live_parameters", "max_reuse_distance",
    "gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save", "module_granularity_threshold",
    "use_all_reduce_for_fetch_params", "allgather_sequential",
)  # fmt: skip
_TUNING = (
    "contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce", "allgather_partitions",
    "allgather_bucket_size", "overlap_comm", "compute_grad_norm", "retain_gpu_grad_partition_until_step",
    "load_from_fp32_weights", "elastic_checkpoint", "sub_group_size", "cpu_offload_use_pin_memory",
    "ignore_unused_parameters", "legacy_stage1", "round_robin_gradients", "parameter_alignment",
    "zero_hpz_partition_size", "mics_hierarchical_params_gather", "memory_efficient_linear",
    "pipeline_loading_checkpoint", "override_module_apply", "log_trace_cache_warnings", "enable_sanity_checks",
    "save_muon_momentum_buffer_in_memory", "leaf_module", "reflow",
    # Some of transformers' guides put it here.
    "aio",
)  # fmt: skip
_OFFLOAD_TUNING = (
    "buffer_count", "buffer_size", "max_in_cpu", "pin_memory", "pipeline_read", "pipeline_write", "fast_init", "ratio",
    "super_offload", "cpuadam_cores_perc",
)  # fmt: skip
_LOSSY = (
    "zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zeropp_loco_param",
    "zenflow",
)  # fmt: skip


class Setting(NamedTuple):
    """An option's value, with the key and the value that it comes from."""

    value: Any
    key: str
    given: Any


def read_zero(config: Section) -> dict[str, Setting]:
    if isinstance(enabled := config.get("zero_optimization"), bool):
        return {"stage": Setting(1, "zero_optimization", enabled)}
    zero = config.section("zero_optimization")
    zero.ignore(*_TUNING, *_STAGE_3_TUNING, *(f"stage3_{name}" for name in _STAGE_3_TUNING))
    for name in _LOSSY:
        zero.refuse(name)

    settings = {}
    if (stage := zero.count("stage", least=0)) is not None:
        if stage > 3:
            raise zero.wrong("stage", "0, 1, 2 or 3")
        settings["stage"] = Setting(max(stage, 1), zero.key("stage"), stage)
    if stage == 0:
        zero.source.notes.append("stage 0 runs as stage 1, which gives the same results in less memory")
    sizes = {
        "reduce_bucket_size": ("bucket_size", 1),
        "param_persistence_threshold": ("min_sharded_size", 0),
        "stage3_param_persistence_threshold": ("min_sharded_size", 0),
        "mics_shard_size": ("shard_size", -1),
    }
    for name, (option, least) in sizes.items():
        size = zero.count(name, least)
        if size is not None and (size > 0 or option != "shard_size"):
            # DeepSpeed leaves a parameter of exactly the threshold's size unsharded.
            settings[option] = Setting(size + (option == "min_sharded_size"), zero.key(name), size)
    return settings | _read_offload(zero, stage)


def read_activations(config: Section) -> dict[str, Setting]:
    """The section only sets up the checkpoints that the model's own code makes."""
    name, key = "activation_checkpointing", "cpu_checkpointing"
    if not isinstance(config.values.get(name), Mapping):
        config.ignore(name)
        return {}
    section = config.section(name)
    section.ignore(*(other for other in section.values if other != key))
    return {"offload_activations": Setting(True, section.key(key), True)} if section.flag(key) else {}


def _read_offload(zero: Section, stage: int | None) -> dict[str, Setting]:
    settings = {}
    kinds = (
        ("offload_parameters", "offload_param", ("cpu_offload_param", "cpu_offload_params"), (None, 3)),
        ("offload_optimizer", "offload_optimizer", ("cpu_offload",), (None, 1, 2, 3)),
    )
    for option, name, old_names, stages in kinds:
        if stage not in stages:
            zero.ignore(name, *old_names)
            continue
        for old in old_names:
            if zero.flag(old):
                settings[option] = Setting(True, zero.key(old), True)
        offload = zero.section(name)
        offload.ignore(*_OFFLOAD_TUNING)
        if (device := offload.text("device", ("none", "cpu", "nvme"))) is not None:
            settings[option] = Setting(device != "none", offload.key("device"), device)
        if device == "nvme":
            folder = offload.need("nvme_path", offload.text("nvme_path"))
            settings["nvme_path"] = Setting(folder, offload.key("nvme_path"), folder)
        else:
            offload.ignore("nvme_path")
    weights, state = settings.get("offload_parameters"), settings.get("offload_optimizer")
    if weights and weights.value and not (state and state.value):
        settings["offload_optimizer"] = weights
        zero.source.notes.append("the optimizer is offloaded too, since the step runs where the weights are")
    return settings
