"""Translates a DeepSpeed config into our options and what the trainer must agree with, and reports what was ignored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from speed_strategy.deepspeed_config.optimizers import OptimizerSpec, read_optimizer
from speed_strategy.deepspeed_config.precision import Precision, read_precision
from speed_strategy.deepspeed_config.scheduler import SchedulerSpec, read_scheduler
from speed_strategy.deepspeed_config.section import Section, Source
from speed_strategy.deepspeed_config.techniques import Technique, read_techniques
from speed_strategy.deepspeed_config.zero import Setting, read_activations, read_zero

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_TUNING = (
    "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level", "timers",
    "flops_profiler", "comms_logger", "tensorboard", "wandb", "csv_monitor", "comet", "autotuning", "aio", "checkpoint",
    "nebula", "datastates", "compile", "disable_allgather", "allgather_size",
    "disable_python_gc", "prescale_gradients", "gradient_predivide_factor", "communication_data_type",
    "seq_parallel_communication_data_type", "fp32_allreduce", "sparse_gradients", "vocabulary_size",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "dataloader_drop_last",
    "managed_gradient_accumulation", "use_data_before_expert_parallelism", "graph_harvesting",
)  # fmt: skip
# Configs in use have these, though DeepSpeed reads none of them at the top level.
_UNREAD = (
    "comms_config", "monitor_config", "cuda_visible_devices", "CUDA_VISIBLE_DEVICES", "mlflow", "tag_validation",
    "load_universal", "use_node_local_storage", "parallel_write", "zero3_init_flag", "zero3_save_16bit_model",
    "deepspeed_multinode_launcher", "deepspeed_hostfile", "$schema", "_comment", "comment",
)  # fmt: skip
_LACKING = (
    "amp", "compression_training", "quantize_training", "quantization", "weight_quantization", "eigenvalue",
    "sparse_attention", "progressive_layer_drop", "elasticity", "hybrid_engine", "pipeline", "expert_parallel",
)  # fmt: skip


@dataclass(frozen=True)
class Batches:
    """The three batch-size keys: total = micro-batch * accumulation * world size."""

    source: Source
    total: int | None
    micro: int | None
    accumulation: int | None

    @classmethod
    def read(cls, config: Section) -> "Batches":
        return cls(config.source, config.count(_TOTAL), config.count(_MICRO), config.count(_ACCUMULATION))

    def implied(self, world_size: int) -> tuple[int | None, int | None]:
        """The micro-batch and the accumulation, as far as they follow from the config."""
        total, micro, accumulation = self.total, self.micro, self.accumulation
        if total is None:
            return micro, accumulation
        rest, remainder = divmod(total, world_size * (micro or 1) * (accumulation or 1))
        if remainder or (micro and accumulation and rest != 1):
            factors = f"{_MICRO} is {micro or 'open'}, {_ACCUMULATION} is {accumulation or 'open'}"
            raise self.source.conflict(_TOTAL, total, f"{factors} and there are {world_size} ranks")
        return (micro or rest, accumulation or rest) if micro or accumulation else (None, None)

    def check_accumulation(self, accumulation: float | None, world_size: int, described: str) -> None:
        """None, here and in `check_total`, stands for a value that changes during the run."""
        implied = self.implied(world_size)[1]
        if implied in (None, accumulation):
            return
        if self.accumulation is not None:
            raise self.source.conflict(_ACCUMULATION, implied, described)
        raise self.source.conflict(_TOTAL, self.total, f"{described}, and it takes {implied} micro-batches a step")

    def check_micro_batch(self, micro: int, described: str) -> None:
        if self.micro not in (None, micro):
            raise self.source.conflict(_MICRO, self.micro, described)

    def check_total(self, total: int | None, described: str) -> None:
        if self.total not in (None, total):
            raise self.source.conflict(_TOTAL, self.total, f"{described}, which makes {total or 'it vary'}")


@dataclass(frozen=True, kw_only=True)
class Translation:
    """A translated config. Whatever is None or empty is left to the trainer."""

    source: Source
    settings: dict[str, Setting]
    precision: Precision
    batches: Batches
    clipping: float | None
    omits_clipping: bool
    optimizer: OptimizerSpec | None
    scheduler: SchedulerSpec | None
    techniques: dict[str, Technique]

    def options(self, given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The `given` options of `SpeedConfig`, with the config's."""
        options = dict(given)
        for name, (value, key, stated) in self.settings.items():
            if options.setdefault(name, value) != value:
                raise self.source.conflict(key, stated, f"{prefix}{name}={options[name]!r}")
        if "stage" in self.settings and options["stage"] == 2:
            options.setdefault("accumulate_locally", False)
        return options

    def check_clipping(self, norm: float | None, described: str) -> None:
        if self.clipping not in (None, norm):
            raise self.source.conflict("gradient_clipping", self.clipping, described)

    def note_if_unclipped(self) -> None:
        """For a trainer that doesn't clip of its own accord."""
        if self.omits_clipping:
            self.source.notes.append(
                f"{self.source.name} has no gradient_clipping, so nothing clips unless your code does. DeepSpeed 0.20 "
                "would clip at 1.0, except under Lightning's Trainer. Set the key to 1.0 for that, or to 0"
            )

    def build_techniques(self, classes: Iterable[type], present: Iterable[object], owner: str) -> list[Any]:
        """`classes` are the trainer's own, and `present` is what it has already."""
        built, kinds = [], {kind.__name__: kind for kind in classes}
        for name, (key, keywords) in self.techniques.items():
            if any(isinstance(each, kinds[name]) for each in present):
                raise ValueError(f"{self.source.label(key)} makes a {name}, but {owner} has one too. Keep one.")
            try:
                built.append(kinds[name](**keywords))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{self.source.label(key)}: {error}") from error
        return built

    def report(self) -> list[str]:
        ignored = ", ".join(dict.fromkeys(self.source.ignored))
        lines = [f"ignored, since they only tune DeepSpeed: {ignored}"] if ignored else []
        return [*lines, *dict.fromkeys(self.source.notes)]


def translate(values: Mapping[str, Any], source: Source) -> Translation:
    config = Section(values, source)
    config.ignore(*_TUNING, *_UNREAD)
    for name in _LACKING:
        config.refuse(name, unless=(False, {}))
    tensor_parallel = config.section("tensor_parallel")
    tensor_parallel.refuse("autotp_size", unless=(0, 1))
    tensor_parallel.section("tp").refuse("tp_size", unless=(1,))
    tensor_parallel.skip()
    config.refuse("sequence_parallel_size", unless=(1,))
    config.refuse("gradient_allreduce_op", unless=("mean",))
    config.refuse("deterministic_mode", "Remove it, and call torch.use_deterministic_algorithms(True).")
    data_types = config.section("data_types")
    data_types.ignore("grad_accum_dtype", "buffer_dtype", "keep_in_fp32_modules")
    data_types.refuse("param_dtype", "Remove it, and see the option param_dtype.")
    translation = Translation(
        source=source,
        settings=read_zero(config) | read_activations(config),
        precision=read_precision(config),
        batches=Batches.read(config),
        clipping=config.number("gradient_clipping"),
        omits_clipping=source.has_config and values.get("gradient_clipping") is None,
        optimizer=read_optimizer(config),
        scheduler=read_scheduler(config),
        techniques=read_techniques(config),
    )
    config.refuse_unknown_keys()
    return translation
