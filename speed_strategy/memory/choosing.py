"""Chooses the stage and offloading for `stage="auto"`: the fastest mode that fits in memory."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from speed_strategy._compat import tree_leaves
from speed_strategy.config import SpeedConfig
from speed_strategy.memory.budget import USABLE, Budget, free_on_disk, free_on_gpu, free_on_host
from speed_strategy.memory.doubles import size_of
from speed_strategy.memory.footprint import Estimator
from speed_strategy.memory.modes import REMEDIES, Verdict, judge, modes, name_of
from speed_strategy.memory.trace import Trace, Untraceable
from speed_strategy.memory.workload import Workload, steps_of
from speed_strategy.sizes import format_size, parse_size
from speed_strategy.zero.offload.mmap_weights import is_mapped
from speed_strategy.zero.params.init import require_shapes, shards_weights

# The fraction of a rank's memory that is reserved for activations when no batch is known.
_FOR_ACTIVATIONS = 1 / 3


class NothingFits(RuntimeError):
    pass


class StageChooser:
    """All ranks call its methods together, and get the same result. `gather` lists each rank's value."""

    def __init__(self, config: SpeedConfig, gather: Callable[[Any], list[Any]]) -> None:
        self.explanation: list[str] = []
        self._config, self._gather = config, gather
        self._budget: Budget | None = None
        # Tracing runs the user's code, so `choose` reuses the traces of `guess` unless the model has changed.
        self._traces: dict[tuple, dict[tuple, Trace]] = {}
        # Whether the weights were on the meta device or memory-mapped, so that only rank 0 has their values.
        self.in_files = False

    def guess(self, workload: Workload) -> SpeedConfig:
        """A mode to start in before the optimizers are known. It assumes AdamW, and returns one even if none fits."""
        trained = [param for param in workload.model.parameters() if param.requires_grad]
        try:
            return self.choose(replace(workload, optimizers=[torch.optim.AdamW(trained)] if trained else []))
        except NothingFits:
            return _prepared(workload, list(modes(self._config, workload))[-1])

    def choose(self, workload: Workload) -> SpeedConfig:
        """The fastest mode that fits on every rank."""
        model, configs = workload.model, list(modes(self._config, workload))
        require_shapes(model)
        # Measure only once, before any rank has started to allocate.
        budget = self._budget = self._budget or self._measure(workload)
        self.in_files = any(
            self._gather(any(param.is_meta or _is_memory_mapped(param) for param in model.parameters()))
        )
        workload = replace(workload, local_ranks=budget.sharers, in_files=self.in_files, steps=steps_of(model))
        form = (id(model), *((name, size_of(p), p.requires_grad) for name, p in model.named_parameters()))
        try:
            verdicts, assumed = _judge_all(Estimator(workload, self._traces.setdefault(form, {})), configs, budget)
        except Untraceable as error:
            verdicts, assumed = _judge_all(Estimator(replace(workload, steps=None)), configs, budget)
            assumed = f"{error} {assumed}"
        # The rank that needs most decides, and its figures are shown.
        verdicts, assumed = max(self._gather((verdicts, assumed)), key=lambda each: _first_fit(each[0]))
        self.explanation = self._explain(verdicts, assumed, budget)
        if (index := _first_fit(verdicts)) == len(verdicts):
            raise NothingFits("\n".join([*self.explanation, f"What may help: {REMEDIES}."]))
        return _prepared(workload, configs[index])

    def _measure(self, workload: Workload) -> Budget:
        """The least that any rank has. What is held already is part of each estimate, and so counts as free."""
        model, device, config = workload.model, workload.device, self._config
        sharers, on_cpu = self._gather(platform.node()).count(platform.node()), device.type == "cpu"
        states = [o.state for o in workload.optimizers or () if isinstance(o.state, dict)]
        tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not _is_memory_mapped(tensor)]
        tensors += [leaf for leaf in tree_leaves([[*state.values()] for state in states]) if torch.is_tensor(leaf)]
        host = free_on_host() // sharers + sum(size_of(tensor) for tensor in tensors if tensor.is_cpu)
        if config.memory_limit is not None:
            own = parse_size("memory_limit", config.memory_limit)
        else:
            own = host if on_cpu else free_on_gpu(device) + sum(size_of(t) for t in tensors if t.is_cuda)
        disk = 0 if config.nvme_path is None else free_on_disk(config.nvme_path) // sharers
        own, host, disk, sharers = map(min, zip(*self._gather((own, host, disk, sharers)), strict=True))
        pooled = 1 if on_cpu and config.memory_limit is not None else sharers
        return Budget(device=own, host=None if on_cpu else host, disk=disk, on_cpu=on_cpu, sharers=pooled)

    def _explain(self, verdicts: Sequence[Verdict], assumed: str, budget: Budget) -> list[str]:
        index, given = _first_fit(verdicts), self._config.memory_limit is not None
        has = f"{USABLE:.0%} of {'memory_limit,' if given else 'the free'} {format_size(budget.device)}"
        has += "" if budget.host is None else f" on the GPU and {format_size(budget.host)} on the host"
        if index < len(verdicts) and (chosen := verdicts[index]).footprint is not None:
            needs = f"needs {format_size(chosen.footprint.device)}"
            lines = [
                f'stage="auto" chose {name_of(chosen.config)}, the fastest that fits: a rank {needs}, within {has}.'
            ]
        else:
            lines = [f'stage="auto" found no mode that fits within {has} a rank.']
        for passed in (each for each in verdicts[:index] if each.config.stage != 1):
            lines.append(f"  {name_of(passed.config)}: {'needs ' if passed.footprint else ''}{passed.problem}")
        return [*lines, assumed]


def _prepared(workload: Workload, config: SpeedConfig) -> SpeedConfig:
    """Copy memory-mapped weights into memory unless they will be sharded, or each step would be written to disk."""
    if workload.device.type == "cpu" and not shards_weights(config, workload.device, workload.world_size):
        for param in filter(_is_memory_mapped, workload.model.parameters()):
            param.data = param.data.clone()
    return config


def _is_memory_mapped(tensor: torch.Tensor) -> bool:
    return type(tensor) is nn.Parameter and tensor.layout == torch.strided and is_mapped(tensor)


def _first_fit(verdicts: Sequence[Verdict]) -> int:
    return next((index for index, verdict in enumerate(verdicts) if verdict.problem is None), len(verdicts))


def _judge_all(estimator: Estimator, configs: Sequence[SpeedConfig], budget: Budget) -> tuple[list[Verdict], str]:
    """The verdicts, which may end at the first mode that fits, and what was assumed of activations."""
    steps = estimator.workload.steps
    reserve = 0 if steps else int(_FOR_ACTIVATIONS * budget.device)
    verdicts = []
    for config in configs:
        verdicts.append(judge(estimator, config, budget, reserve))
        if verdicts[-1].problem is None:
            break
    if steps:
        return verdicts, f"Activations are those of {steps.batch}."
    assumed = f"No batch is known yet, so a third of the memory, {format_size(reserve)}, is counted for activations."
    if verdicts[-1].problem is None:
        return verdicts, assumed
    # That was only a guess. If the rest fits, the mode that leaves most room gets its chance.
    bare = [judge(estimator, config, budget) for config in configs]
    room = {i: v.footprint.training for i, v in enumerate(bare) if v.footprint is not None and v.problem is None}
    if not room:
        return bare, "No batch is known yet, so activations come on top of these figures."
    best = min(room, key=room.__getitem__)
    left = format_size(int(USABLE * budget.device) - room[best])
    return [*verdicts[:best], bare[best]], f"{assumed} No mode leaves that much, and this one leaves most: {left}."
