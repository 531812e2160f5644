"""How much memory a recipe needs in each mode, worked out without its weights."""

import inspect
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import psutil
import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from speed_strategy._compat import tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.data.packing.transformers_models import keep_samples_apart
from speed_strategy.deepspeed_config import configure
from speed_strategy.memory.budget import Budget, free_on_disk, free_on_gpu, free_on_host
from speed_strategy.memory.footprint import Estimator
from speed_strategy.memory.modes import Verdict, judge, modes, name_of
from speed_strategy.memory.trace import Untraceable
from speed_strategy.memory.workload import Steps, Workload, steps_of
from speed_strategy.recipe.config.hardware import Hardware, choose_hardware, speed_options
from speed_strategy.recipe.config.importing import instantiate
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.build import build_meta_model, build_reference
from speed_strategy.recipe.model.largest_batch import recipe_steps
from speed_strategy.recipe.model.reference import reference_config
from speed_strategy.recipe.run.optimizer import build_optimizer
from speed_strategy.sizes import parse_size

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


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """
    Attributes:
        verdicts: One for each mode, fastest first.
        own: Those of the recipe's mode, or of the modes that its stage="auto" chooses from. Empty under DDP.
        notes: What had to be assumed.
    """

    hardware: Hardware
    workload: Workload
    budget: Budget
    verdicts: list[Verdict]
    own: list[Verdict]
    is_auto: bool
    notes: list[str]


@dataclass
class _MetaTask:
    """What a recipe trains, on the meta device."""

    model: nn.Module
    optimizers: list[Optimizer]
    steps: Steps | None
    in_files: bool
    notes: list[str] = field(default_factory=list)


def estimate(recipe: Recipe, target: Target) -> Estimate:
    transformers.logging.set_verbosity_error()
    hardware, options = _hardware(recipe, target), speed_options(recipe)
    config = configure(options or {})[0]
    task = _meta_task(recipe)
    if (size := config.sequence_parallel) > 1:
        task.notes.append(
            f"The figures are for whole sequences. With sequence_parallel={size}, a rank has about 1/{size} of the "
            "activations, so more may fit."
        )
    workload = _workload(recipe, hardware, task)
    budget, estimator = _budget(config, hardware, target), Estimator(workload)
    own = [*modes(config, workload)] if config.stage == "auto" else [replace(config, memory_limit=None)]
    opened = (replace(config, nvme_path=folder, **_OPEN) for folder in (None, config.nvme_path or "."))  # type: ignore[arg-type]
    others = [mode for each in opened for mode in modes(each, workload)]
    # The recipe's own options take the place of the plain ones in their row.
    rows = {name_of(each): each for each in (*others, *own)}
    try:
        config.check_run(workload.device.type, workload.world_size, hardware.precision)
        verdicts = {name: judge(estimator, each, budget) for name, each in rows.items()}
    except (Untraceable, ValueError) as error:
        raise RecipeError(str(error)) from error
    return Estimate(
        hardware=hardware,
        workload=workload,
        budget=budget,
        verdicts=list(verdicts.values()),
        own=[verdicts[name_of(each)] for each in own] if options is not None else [],
        is_auto=config.stage == "auto",
        notes=task.notes,
    )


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


def _workload(recipe: Recipe, hardware: Hardware, task: _MetaTask) -> Workload:
    if hardware.precision == "bf16-true":
        torch.nn.Module.to(task.model, torch.bfloat16)
    return Workload(
        model=task.model,
        optimizers=task.optimizers,
        device=torch.device(hardware.accelerator),
        world_size=hardware.ranks,
        local_ranks=hardware.devices,
        autocast_dtype=_AUTOCAST.get(hardware.precision),
        accumulates=recipe.trainer.accumulate_grad_batches > 1,
        in_files=task.in_files,
        steps=task.steps,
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


def _meta_task(recipe: Recipe) -> _MetaTask:
    if recipe.module.class_path is None:
        model = build_meta_model(recipe)
        theirs = reference_config(recipe, model.config, load_tokenizer(recipe))
        reference = build_reference(recipe, theirs, model, speed=None, is_first=True)
        both = model if reference is None else nn.ModuleList([model, reference])
        keep_samples_apart(both)
        steps = recipe_steps(recipe, model, reference)
        return _MetaTask(both, [build_optimizer(model, recipe, 0)], steps, in_files=True)
    remedy = "speed estimate builds it without values, so its constructor must not read any."
    with blame(f"Cannot build {recipe.module.class_path} on the meta device", remedy), torch.device("meta"):
        module = instantiate("module", recipe.module)
        if late := isinstance(module, LightningModule) and is_overridden("configure_model", module):
            module.configure_model()
    if not isinstance(module, nn.Module):
        raise RecipeError(f"module.class_path must give a model, but gave a {type(module).__name__}.")
    notes: list[str] = []
    return _MetaTask(module, _optimizers(recipe, module, notes), _steps(recipe, module, notes), late, notes)


def _optimizers(recipe: Recipe, module: nn.Module, notes: list[str]) -> list[Optimizer]:
    if isinstance(module, LightningModule) and is_overridden("configure_optimizers", module):
        with suppress(Exception):  # It may ask the Trainer for the number of steps.
            made = tree_leaves(module.configure_optimizers())
            if optimizers := [each for each in made if isinstance(each, Optimizer)]:
                return optimizers
        notes.append("configure_optimizers doesn't run without a Trainer, so AdamW is assumed.")
    return [build_optimizer(module, recipe, 0)]


def _steps(recipe: Recipe, module: nn.Module, notes: list[str]) -> Steps | None:
    try:
        source: Any = instantiate("datamodule", recipe.datamodule) if recipe.datamodule.class_path else module
        if hasattr(source, "setup"):
            source.setup("fit")
        batch = next(iter(source.train_dataloader()))
    except RecipeError:
        raise
    except Exception as error:  # The data may not be on this machine.
        notes.append(f"No batch could be read ({type(error).__name__}: {error}).")
        return steps_of(module)
    if not getattr(module, "automatic_optimization", True):
        notes.append("A training_step under manual optimization doesn't run without a Trainer.")
        return steps_of(module)
    shapes = ", ".join(str(tuple(leaf.shape)) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return Steps(module, f"the data's first batch, {shapes}".rstrip(", "), partial(_train, batch))


def _train(batch: Any, module: Any) -> Any:
    if not isinstance(module, LightningModule):
        return module.loss(module(batch), batch)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That self.log has no Trainer.
        return module.training_step(batch, 0) if takes_index else module.training_step(batch)
