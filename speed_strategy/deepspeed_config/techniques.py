"""The sections `data_efficiency` and `curriculum_learning`, as the keywords of our techniques."""

import bisect
from pathlib import PurePath
from typing import Any, NamedTuple

from speed_strategy.data.schedule import Schedule
from speed_strategy.deepspeed_config.section import Section

_LENGTH_MODES = {"seqlen": "truncate", "seqlen_truncate": "truncate", "seqlen_reshape": "reshape"}
_MOST_LENGTHS = 2**14


class Technique(NamedTuple):
    key: str
    keywords: dict[str, Any]


def read_techniques(config: Section) -> dict[str, Technique]:
    """The techniques by class name, which is the same for both trainers."""
    found: dict[str, Technique] = {}
    if legacy := _enabled(config.section("curriculum_learning")):
        legacy.text("curriculum_type", ("seqlen",))
        found["SequenceLengthWarmup"] = Technique(legacy.path, {"schedule": _schedule(legacy)})

    efficiency = config.section("data_efficiency")
    sampling, routing = efficiency.section("data_sampling"), efficiency.section("data_routing")
    sampling.ignore("num_epochs", "num_workers", "pin_memory")
    sampling.refuse("dynamic_batching", "The nearest is TokenBudget, which packs batches in its own way.")
    seed = 1234 if (given := efficiency.count("seed", least=0)) is None else given
    if curriculum := _enabled(sampling.section("curriculum_learning"), efficiency, sampling):
        _read_curriculum(curriculum, seed, found)
    if dropping := _enabled(routing.section("random_ltd"), efficiency, routing):
        found["TokenDropping"] = Technique(dropping.path, _read_dropping(dropping) | {"seed": seed})
    return found


def _enabled(section: Section, *parents: Section) -> Section | None:
    off = [parent.key("enabled") for parent in parents if parent.flag("enabled") is False]
    if section.flag("enabled"):
        if not off:
            return section
        section.source.notes.append(f"{section.path} is off, since {off[0]} is false")
    section.skip()
    return None


def _read_curriculum(curriculum: Section, seed: int, found: dict[str, Technique]) -> None:
    curriculum.ignore("data_cluster_path")
    metrics = curriculum.section("curriculum_metrics")
    keywords: dict[str, Any] = {}
    curriculum.need("curriculum_metrics", metrics.values or None)
    for name in metrics.values:
        metric = metrics.section(name)
        kind = metric.need("difficulty_type", metric.text("difficulty_type", ("value", "percentile")))
        if metric.text("clustering_type", ("single_cluster", "schedule_based")) == "single_cluster":
            # DeepSpeed only tells the training code such a metric's difficulty, and that code cuts the batch.
            if name not in _LENGTH_MODES or kind != "value" or "SequenceLengthWarmup" in found:
                lengths = ", ".join(_LENGTH_MODES)
                raise metrics.error(name, f"is single_cluster, which works for one length, by value: {lengths}.")
            metric.ignore("index_to_sample_path", "index_to_metric_path")
            warmup = {"schedule": _schedule(metric), "mode": _LENGTH_MODES[name]}
            found["SequenceLengthWarmup"] = Technique(metric.path, warmup)
            continue
        metric.get("index_to_metric_path")
        index = PurePath(metric.need("index_to_sample_path", metric.text("index_to_sample_path")))
        analysed, analysis = index.parent.name, str(index.parent.parent)
        if not index.name.startswith(f"{analysed}_index_to_sample"):
            raise metric.wrong("index_to_sample_path", "as the analyzer wrote it: FOLDER/NAME/NAME_index_to_sample")
        if keywords.setdefault("analysis", analysis) != analysis:
            raise metric.wrong("index_to_sample_path", f"in {keywords['analysis']}, with the other metrics")
        if kind == "percentile" and metric.count("max_difficulty") not in (None, 100):
            raise metric.wrong("max_difficulty", "100, since DeepSpeed takes it for the whole dataset")
        keywords.setdefault(f"by_{kind}", {})[analysed] = _schedule(metric)
    if keywords:
        found["Curriculum"] = Technique(curriculum.path, {**keywords, "seed": seed})


def _schedule(section: Section) -> dict[str, Any]:
    kinds = ("fixed_linear", "fixed_root", "fixed_discrete")
    kind, config = (
        section.need("schedule_type", section.text("schedule_type", kinds)),
        section.section("schedule_config"),
    )
    start, end = section.count("min_difficulty", least=0), section.count("max_difficulty")
    steps, unit = config.count("total_curriculum_step"), config.count("difficulty_step")
    root, values, until = config.number("root_degree"), config.numbers("difficulty"), config.numbers("max_step")
    schedule: dict[str, Any]
    if kind == "fixed_discrete":
        schedule = {"values": config.need("difficulty", values), "until": config.need("max_step", until)}
    else:
        schedule = {
            "start": section.need("min_difficulty", start),
            "end": section.need("max_difficulty", end),
            "steps": config.need("total_curriculum_step", steps),
            "multiple_of": config.need("difficulty_step", unit),
        }
        if kind == "fixed_root":
            schedule["root"] = config.need("root_degree", root)
    try:
        Schedule.of(schedule)
    except (TypeError, ValueError) as error:
        raise section.error("schedule_config", f"is not valid. {error}") from error
    return schedule


def _read_dropping(section: Section) -> dict[str, Any]:
    section.ignore("total_layer_num", "random_ltd_layer_num", "model_mask_name", "model_type")
    section.ignore("micro_batch_size", "global_batch_size")
    section.refuse("layer_token_lr_schedule")
    remedy = (
        "Remove the key if your blocks take the batch first, as transformers' do. "
        "If they take the tokens first, replace random_ltd by TokenDropping with layouts."
    )
    section.refuse("hidden_state_order", remedy, unless=("batch_seq_dim",))
    schedule = section.section("random_ltd_schedule")
    schedule.text("schedule_type", ("fixed_linear",))
    config = schedule.section("schedule_config")
    start, end = (schedule.need(name, schedule.count(name)) for name in ("min_value", "max_value"))
    steps, unit = (config.need(name, config.count(name)) for name in ("require_steps", "seq_per_step"))
    if not (unit <= start <= end <= start + _MOST_LENGTHS * unit and max(steps, end) < 2**31):
        raise schedule.wrong("min_value", f"from seq_per_step to max_value, and at most {_MOST_LENGTHS} rises below it")
    layers = section.numbers("random_ltd_layer_id")
    return {"schedule": _kept_tokens(start, end, steps, unit), **({"layers": layers} if layers else {})}


def _kept_tokens(start: int, end: int, steps: int, unit: int) -> dict[str, list[int]]:
    """A table, since DeepSpeed counts this ramp's steps from 0, and ours start at 1."""

    def kept(done: int) -> int:
        return min(int(done / steps * (end - start) + start) // unit * unit, end)

    # An end that is no multiple is reached only after the last step.
    every_step = range(steps * (2 + unit))
    values, until = [kept(0)], []
    while values[-1] < kept(every_step[-1]):
        until.append(bisect.bisect_right(every_step, values[-1], key=kept))
        values.append(kept(until[-1]))
    return {"values": values, "until": until}
