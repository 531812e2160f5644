"""`speed estimate`."""

import argparse
from collections.abc import Sequence
from typing import Any

from omegaconf import MISSING

from speed_strategy.cli.common import reporting
from speed_strategy.memory.budget import USABLE, Budget
from speed_strategy.memory.modes import REMEDIES, Verdict, name_of
from speed_strategy.memory.workload import Workload
from speed_strategy.recipe.config.hardware import Hardware
from speed_strategy.recipe.config.load import load_recipe, read_values
from speed_strategy.recipe.errors import RecipeError, require_package
from speed_strategy.recipe.text import say
from speed_strategy.sizes import format_size, parse_size

_MOST_RANKS = 2**20


def main(arguments: argparse.Namespace) -> None:
    for flag, count in (("--ranks", arguments.ranks), ("--hosts", arguments.hosts)):
        if count is not None and not 1 <= count <= _MOST_RANKS:
            raise RecipeError(f"{flag} must be from 1 to {_MOST_RANKS}, but is {count}.")
    sizes = {"--gpu-memory": arguments.gpu_memory, "--host-memory": arguments.host_memory}
    with reporting(ValueError):
        gpu, host = (None if text is None else parse_size(flag, text) for flag, text in sizes.items())
    recipe = load_recipe(arguments.recipe, [*_stand_in_data(read_values(arguments.recipe)), *arguments.overrides])
    require_package("transformers", "`speed estimate`")

    # Importing this takes seconds, which a mistake in the recipe shouldn't wait for.
    from speed_strategy.recipe.run.estimate import Target, estimate

    found = estimate(recipe, Target(ranks=arguments.ranks, hosts=arguments.hosts, gpu_memory=gpu, host_memory=host))
    lines = [*_heading(found.workload, found.hardware, found.budget), *found.notes, ""]
    lines += [*_table(found.verdicts, found.budget), "", *_conclusion(found.verdicts, found.own, found.is_auto)]
    say("\n".join(lines))


def _stand_in_data(values: dict[str, Any]) -> list[str]:
    """No text is read, so a recipe needn't name any yet."""
    data = values.get("data")
    named = isinstance(data, dict) and data.get("path") not in (None, MISSING)
    return [] if named or values.get("module") else ["data.path=unread.txt"]


def _heading(workload: Workload, hardware: Hardware, budget: Budget) -> list[str]:
    from speed_strategy.recipe.model.quantization.layers import count_weights, describe_packed

    total, ranks = count_weights(workload.model)[0], workload.world_size
    trained = sum(param.numel() for param in workload.model.parameters() if param.requires_grad)
    optimizers = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in workload.optimizers or ()))
    batch = f"each with {workload.steps.batch} at a time" if workload.steps else "with no activations counted"
    has = format_size(budget.device) + (" of memory" if budget.on_cpu else " on the GPU")
    has += "" if budget.host is None else f" and {format_size(budget.host)} on the host"
    return [
        f"Model: {total:,} parameters, {'all' if trained == total else f'{trained:,}'} trained by "
        f"{optimizers}, {hardware.precision}",
        *describe_packed(workload.model),
        f"Ranks: {ranks} on {hardware.accelerator}, {batch}",
        f"Each has {has}. A mode fits if it needs at most {USABLE:.0%} of that.",
    ]


def _table(verdicts: Sequence[Verdict], budget: Budget) -> list[str]:
    columns = {"State": "state", "Training": "training", "Peak": "device", "Host": "host"}
    if budget.on_cpu:
        del columns["Host"]
    columns |= {"Saving": "saving", "Disk": "disk"}
    cells = [["For each rank", *columns, "Fits"]]
    for verdict in verdicts:
        sizes = [getattr(verdict.footprint, field, 0) for field in columns.values()]
        fits = "yes" if verdict.problem is None else f"no: {verdict.problem}"
        cells.append([name_of(verdict.config), *(format_size(size) if size else "-" for size in sizes), fits])
    first, *widths, _ = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, sizes, widths), fits]) for name, *sizes, fits in cells]


def _conclusion(verdicts: Sequence[Verdict], own: Sequence[Verdict], auto: bool) -> list[str]:
    """`own` is the recipe's mode, or those that its stage="auto" chooses from."""
    lines = []
    if auto:
        chosen = next((name_of(verdict.config) for verdict in own if verdict.problem is None), None)
        lines.append(f"The recipe's stage=auto {f'chooses {chosen}' if chosen else 'finds no mode that fits'}.")
    elif own:
        lines.append(f"The recipe has {name_of(own[0].config)}, which {'does not fit' if own[0].problem else 'fits'}.")
    fastest = next((verdict.config for verdict in verdicts if verdict.problem is None), None)
    if fastest is None:
        return [*lines, f"Nothing fits. What may help: {REMEDIES}."]
    keys = [f"stage={fastest.stage}"]
    keys += [f"{name}=true" for name in ("offload_optimizer", "offload_parameters") if getattr(fastest, name)]
    keys += ["nvme_path=FOLDER"] * (fastest.nvme_path is not None)
    keys += ["accumulate_locally=false"] * (fastest.stage == 2 and not fastest.accumulate_locally)
    return [*lines, f"The fastest that fits is {name_of(fastest)}: {' '.join(f'speed.{key}' for key in keys)}"]
