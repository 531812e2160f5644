"""`speed.config`, a DeepSpeed config, as ordinary keys of the recipe."""

import os
from dataclasses import asdict
from typing import Any

from speed_strategy._logging import notice
from speed_strategy.deepspeed_config import Translation
from speed_strategy.deepspeed_config.keywords import KEYWORDS, split
from speed_strategy.deepspeed_config.precision import MIXED
from speed_strategy.deepspeed_config.section import AUTO
from speed_strategy.ops.optim.muon import MuonAdamW
from speed_strategy.recipe.config.hardware import choose_hardware
from speed_strategy.recipe.config.optimizer import OPTIMIZERS
from speed_strategy.recipe.config.schema import KEY_TYPES
from speed_strategy.recipe.config.trainer import TrainerSection
from speed_strategy.recipe.errors import RecipeError

_TECHNIQUES = {
    "Curriculum": "curriculum",
    "SequenceLengthWarmup": "sequence_length_warmup",
    "TokenDropping": "token_dropping",
}


def apply_deepspeed(values: dict[str, Any]) -> None:
    """Replace the config by what it means, so that the recipe of a run's folder stands alone."""
    speed = values.get("speed")
    if not isinstance(speed, dict) or not speed.keys() & {"config", *KEYWORDS}:
        return
    given = speed.pop("config", None)
    try:
        options, config = split(speed, given)
        values["speed"] = config.options(options, prefix="the recipe has speed.")
        if "nvme_path" in config.settings and "nvme_path" not in speed and isinstance(given, str):
            values["speed"]["nvme_path"] = os.path.join(os.path.dirname(given), values["speed"]["nvme_path"])
        for fill in (_precision, _batches, _optimizer, _scheduler, _techniques):
            fill(_Keys(values, config))
    except (TypeError, ValueError) as error:
        raise RecipeError(str(error)) from error
    if all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK")):
        for line in config.report():
            notice(line)


class _Keys:
    def __init__(self, values: dict[str, Any], config: Translation) -> None:
        self.values, self.config = values, config

    def section(self, name: str) -> dict[str, Any]:
        if self.values.get(name) is None:
            self.values[name] = {}
        if not isinstance(section := self.values[name], dict):
            raise ValueError(f"{name} must be a section with keys of its own, but is {section!r}.")
        return section

    def set(self, ours: str, value: Any, theirs: str) -> None:
        parent, name = ours.split(".")
        if (stated := self.section(parent).setdefault(name, value)) != value:
            raise self.config.source.conflict(theirs, value, f"the recipe has {ours}={stated}")


def _precision(keys: _Keys) -> None:
    config, trainer = keys.config, keys.section("trainer")
    if trainer.get("precision", AUTO) == AUTO and (config.precision.wanted or config.precision.rules_out("bf16")):
        trainer["precision"] = MIXED.get(config.precision.wanted or "", "32-true")
    if (precision := trainer.get("precision", AUTO)) != AUTO:
        config.precision.check(precision, f"the recipe has trainer.precision={precision}")
    if precision == MIXED["fp16"] and config.precision.loss_scale is not None:
        keys.section("speed").update(asdict(config.precision.loss_scale))
    if config.clipping is not None:
        norm = trainer.setdefault("gradient_clip_val", config.clipping)
        config.check_clipping(norm or 0, f"the recipe has trainer.gradient_clip_val={norm}")


def _batches(keys: _Keys) -> None:
    batches, data, trainer = keys.config.batches, keys.section("data"), keys.section("trainer")
    ranks, copies = _ranks(trainer) if batches.total else 1, keys.section("speed").get("sequence_parallel")
    if type(copies) is int and 0 < copies <= ranks and trainer.get("strategy") != "ddp":
        ranks //= copies
    micro, accumulation = batches.implied(ranks)
    size, steps = data.get("batch_size", micro), trainer.get("accumulate_grad_batches", accumulation)
    if not all(each is None or (type(each) is int and each > 0) for each in (size, steps)):
        return  # That is refused with the rest of the recipe.
    if keys.section("module").get("class_path") and (batches.total or size):
        keys.config.source.notes.append("the batch size is your DataLoader's, whatever the DeepSpeed config says")
        size = None
    elif batches.total:
        size = size or max(1, batches.total // (ranks * (steps or 1)))
        steps = steps or max(1, batches.total // (ranks * size))
    sized, stepped = f"data.batch_size={size}", f"trainer.accumulate_grad_batches={steps}"
    if size:
        batches.check_micro_batch(data.setdefault("batch_size", size), f"the recipe has {sized}")
    if steps:
        trainer.setdefault("accumulate_grad_batches", steps)
        batches.check_accumulation(steps, ranks, f"the recipe has {stepped}")
    if size and steps:
        batches.check_total(size * steps * ranks, f"the recipe has {sized} and {stepped} on {ranks} ranks")


def _ranks(trainer: dict[str, Any]) -> int:
    where = {name: trainer[name] for name in ("accelerator", "devices") if name in trainer}
    return choose_hardware(TrainerSection(max_steps=1, **where)).ranks


def _optimizer(keys: _Keys) -> None:
    if (optimizer := keys.config.optimizer) is None:
        return
    label = keys.config.source.label
    kind = "deepspeed_muon" if optimizer.kind is MuonAdamW else optimizer.kind.__name__.lower().removeprefix("fused")
    if kind not in OPTIMIZERS:
        raise ValueError(f"{label('optimizer.type')} is {optimizer.name}, but recipes have {', '.join(OPTIMIZERS)}.")
    keys.set("optimizer.name", kind, "optimizer.type")
    for name, value in optimizer.params.items():
        if f"optimizer.{name}" in KEY_TYPES:
            keys.set(f"optimizer.{name}", list(value) if name == "betas" else value, f"optimizer.params.{name}")
        elif value:
            raise ValueError(f"{label(f'optimizer.params.{name}')} is {value}, which recipes lack. Remove it.")
    keys.section("optimizer").setdefault("decay_vectors", True)


def _scheduler(keys: _Keys) -> None:
    if (scheduler := keys.config.scheduler) is None:
        return
    if section := keys.section("scheduler"):
        scheduler.give_way_to("the recipe")
    else:
        section["deepspeed"] = {
            "type": scheduler.name,
            "params": scheduler.params | dict.fromkeys(scheduler.auto, AUTO),
        }


def _techniques(keys: _Keys) -> None:
    for kind, (key, keywords) in keys.config.techniques.items():
        if section := keys.section(name := _TECHNIQUES[kind]):
            raise ValueError(f"{keys.config.source.label(key)} is on, but the recipe has {name} too. Keep one.")
        # The run makes its own analysis, and has its own seed.
        section.update({name: value for name, value in keywords.items() if name not in ("analysis", "seed")})
