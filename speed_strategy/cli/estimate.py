"""What `speed estimate` prints.

MERGED: `speed estimate`.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
import transformers
from omegaconf import MISSING

from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.memory.budget import USABLE, Budget, free_on_disk, free_on_gpu, free_on_host
from speed_strategy.memory.footprint import Estimator
from speed_strategy.memory.modes import REMEDIES, Verdict, judge, modes, name_of
from speed_strategy.memory.trace import Untraceable
from speed_strategy.memory.workload import Workload
from speed_strategy.recipe.config.extends import find_recipe, read_values
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.outline import Outline, outline
from speed_strategy.recipe.packages import require_package
from speed_strategy.recipe.run.hardware import Hardware, choose_hardware, speed_options
from speed_strategy.recipe.text import printable
from speed_strategy.sizes import format_size, parse_size
from speed_strategy.strategy_checks import check_run

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_OPEN = {"stage": "auto", "keep_gathered": False} | dict.fromkeys(
    ("accumulate_locally", "offload_optimizer", "offload_parameters")
)


@dataclass(frozen=True, kw_only=True)
class Target:
    """The machines to estimate for, where they aren't this one as the recipe would use it."""

    ranks: int | None = None
    hosts: int | None = None
    gpu_memory: int | None = None
    host_memory: int | None = None


def memory_table(recipe: Recipe, target: Target) -> str:
    transformers.logging.set_verbosity_error()
    hardware, options = _hardware(recipe, target), speed_options(recipe)
    config = configure(options or {})[0]
    made = outline(recipe)
    workload = _workload(recipe, hardware, made)
    budget, estimator = _budget(config, hardware, target), Estimator(workload)
    own = [*modes(config, workload)] if config.stage == "auto" else [replace(config, memory_limit=None)]
    others = modes(replace(config, nvme_path=config.nvme_path or ".", **_OPEN), workload)  # type: ignore[arg-type]
    # The recipe's own options take the place of the plain ones in their row.
    rows = {name_of(each): each for each in (*others, *own)}
    try:
        check_run(config, workload.device, hardware.precision, workload.world_size)
        verdicts = {name: judge(estimator, each, budget) for name, each in rows.items()}
    except (Untraceable, ValueError) as error:
        raise RecipeError(str(error)) from error
    lines = [*_heading(workload, hardware, budget), *made.notes, "", *_table(list(verdicts.values()), budget), ""]
    mine = [verdicts[name_of(each)] for each in own] if options is not None else []
    return "\n".join([*lines, *_conclusion(list(verdicts.values()), mine, config.stage == "auto")])


def _hardware(recipe: Recipe, target: Target) -> Hardware:
    trainer = recipe.trainer
    if target.gpu_memory is not None:
        precision = "bf16-mixed" if trainer.precision == "auto" else trainer.precision
        devices = trainer.devices if isinstance(trainer.devices, int) else 1
        hardware = Hardware(accelerator="cuda", devices=devices, num_nodes=1, precision=precision)
    elif trainer.accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise RecipeError("The recipe is for a GPU, and this machine has none. Give its size: --gpu-memory 24GiB.")
    else:
        # --ranks may ask for more GPUs than there are. Under a launcher, only its own number of ranks is valid.
        any_number = replace(trainer, devices="auto")
        hardware = choose_hardware(trainer if target.ranks is None else any_number, recipe.backend)
    hosts = target.hosts or hardware.num_nodes
    if target.ranks is not None and target.ranks % hosts:
        raise RecipeError(f"--ranks is {target.ranks}, which {hosts} hosts can't share equally.")
    return replace(hardware, devices=target.ranks // hosts if target.ranks else hardware.devices, num_nodes=hosts)


def _workload(recipe: Recipe, hardware: Hardware, made: Outline) -> Workload:
    if hardware.precision == "bf16-true":
        torch.nn.Module.to(made.model, torch.bfloat16)
    return Workload(
        model=made.model,
        optimizers=made.optimizers,
        device=torch.device(hardware.accelerator),
        world_size=hardware.devices * hardware.num_nodes,
        local_ranks=hardware.devices,
        autocast_dtype=_AUTOCAST.get(hardware.precision),
        accumulates=recipe.trainer.accumulate_grad_batches > 1,
        in_files=made.in_files,
        steps=made.steps,
    )


def _budget(config: SpeedConfig, hardware: Hardware, target: Target) -> Budget:
    """Of another machine, only what the target gives is known."""
    ranks, on_cpu, here = hardware.devices, hardware.accelerator == "cpu", target.gpu_memory is None
    host = None
    if target.host_memory is not None or here:
        # A rank that has only started is about as large as this process.
        started = psutil.Process().memory_info().rss
        host = max(0, (target.host_memory or free_on_host() + started) // ranks - started)
    disk = free_on_disk(config.nvme_path or ".") // ranks if here else None
    if config.memory_limit is not None and here:
        device = parse_size("memory_limit", config.memory_limit)
        return Budget(
            device=device, host=None if on_cpu else host, disk=disk, on_cpu=on_cpu, sharers=ranks ** (not on_cpu)
        )
    if on_cpu:
        return Budget(device=host or 0, disk=disk, on_cpu=True, sharers=ranks)
    return Budget(device=target.gpu_memory or free_on_gpu(torch.device("cuda", 0)), host=host, disk=disk, sharers=ranks)


def _heading(workload: Workload, hardware: Hardware, budget: Budget) -> list[str]:
    params, ranks = list(workload.model.parameters()), workload.world_size
    total, trained = (sum(p.numel() for p in params if p.requires_grad or frozen) for frozen in (True, False))
    optimizers = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in workload.optimizers or ()))
    batch = f"each with {workload.steps.batch} at a time" if workload.steps else "with no activations counted"
    has = format_size(budget.device) + (" of memory" if budget.on_cpu else " on the GPU")
    has += "" if budget.host is None else f" and {format_size(budget.host)} on the host"
    return [
        f"Model: {total:,} parameters, {'all' if trained == total else f'{trained:,}'} trained by "
        f"{optimizers}, {hardware.precision}",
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


_MOST_RANKS = 2**20


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "estimate",
        help="say how much memory a recipe needs",
        description="Say how much memory a recipe needs at each stage and with each kind of offload, and what fits.",
    )
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a built-in recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="a change to the recipe")
    parser.add_argument("--ranks", type=int, metavar="N", help="ranks in all (default: trainer.devices on each host)")
    parser.add_argument("--hosts", type=int, metavar="N", help="the hosts that they run on (default: 1)")
    parser.add_argument("--gpu-memory", metavar="SIZE", help="estimate for GPUs of this size, such as 24GiB")
    parser.add_argument("--host-memory", metavar="SIZE", help="each host's memory (default: what is free here)")
    parser.set_defaults(handler=_estimate)


def _estimate(arguments: argparse.Namespace) -> None:
    for flag, count in (("--ranks", arguments.ranks), ("--hosts", arguments.hosts)):
        if count is not None and not 1 <= count <= _MOST_RANKS:
            raise RecipeError(f"{flag} must be from 1 to {_MOST_RANKS}, but is {count}.")
    gpu, host = _size("--gpu-memory", arguments.gpu_memory), _size("--host-memory", arguments.host_memory)
    path = find_recipe(arguments.recipe)
    recipe = load_recipe(path, [*_stand_in_data(read_values(path)), *arguments.overrides])
    require_package("transformers", "`speed estimate`")

    # Importing this takes seconds, which a mistake in the recipe shouldn't wait for.
    from speed_strategy.cli.estimate import Target, memory_table

    target = Target(ranks=arguments.ranks, hosts=arguments.hosts, gpu_memory=gpu, host_memory=host)
    print(printable(memory_table(recipe, target), sys.stdout.encoding))


def _stand_in_data(values: dict[str, Any]) -> list[str]:
    """No text is read, so a recipe needn't name any yet."""
    data = values.get("data")
    named = isinstance(data, dict) and data.get("path") not in (None, MISSING)
    return [] if named or values.get("module") else ["data.path=unread.txt"]


def _size(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(flag, text)
    except ValueError as error:
        raise RecipeError(str(error)) from error
