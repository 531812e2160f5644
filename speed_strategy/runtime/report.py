"""The lines printed at the start of a fit."""

from collections import Counter

from speed_strategy.ops.backend import describe_kernels
from speed_strategy.sizes import format_size
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.optim.registry import state_bytes
from speed_strategy.zero.plan import portion


def model_state_bytes(engine: Engine, accumulating: bool) -> tuple[int, int, int]:
    """Weights, gradients and optimizer state on one rank: on its device, offloaded, and under DDP."""
    ranks, config, partition = engine.ranks, engine.config, engine.partition
    moments = {param: size for o in engine.optimizers for param, size in (state_bytes(o) or {}).items()}
    buckets = [*zip(partition.plan.buckets, (b.weights.half_dtype for b in partition.all_buckets), strict=True)]
    held = portion(buckets, moments, ranks.size, partition.reduces)
    keeps_gradients = not partition.reduces or config.stage == 1 or (accumulating and config.accumulate_locally)
    ours = ddp = sum(param.numel() * param.element_size() for param in engine.model.parameters())
    for bucket, half in (each for each in buckets if each[0].trained):
        gradients = sum(param.numel() * param.element_size() for param in bucket.params.values())
        own_moments = sum(moments.get(param, 0) for param in bucket.params.values())
        # DDP holds each gradient twice: in `.grad` and in its buckets.
        ddp += own_moments + gradients * min(ranks.world, 2)
        ours += own_moments
        if bucket.optimizer is None or keeps_gradients:
            ours += gradients if accumulating or half is None else bucket.size * half.itemsize
    ours -= 2 * _frozen_elements(engine)
    away = held.offloaded(partition.placement.offloads_state, partition.placement.offloads_shards)
    return ours - held.spared + held.state + held.shards - away, away, ddp


def _frozen_elements(engine: Engine) -> int:
    return sum(weight.info.numel for weight in engine.partition.frozen.split_now())


def describe(engine: Engine, precision: str, accumulating: bool) -> list[str]:
    ranks, partition = engine.ranks, engine.partition
    split = sum(info.shape.numel() for b in partition.all_buckets if b.weights.half_dtype for info in b.infos)
    split += _frozen_elements(engine)
    # A quantised layer's parameters are bytes.
    quantized = [module for module in engine.model.modules() if hasattr(module, "weight_shapes")]
    total = sum(param.numel() for param in engine.model.parameters())
    total -= sum(param.numel() for module in quantized for param in module.parameters(recurse=False))
    total += sum(shape.numel() for module in quantized for shape in module.weight_shapes.values())  # type: ignore[operator, union-attr]
    ours, away, ddp = model_state_bytes(engine, accumulating)
    steps = "; ".join(f"{type(optimizer).__name__}: {mode.value}" for optimizer, mode in partition.plan.modes.items())
    uncounted = [type(optimizer).__name__ for optimizer in engine.optimizers if state_bytes(optimizer) is None]
    return [
        f"stage {engine.config.stage} on {ranks.world} {ranks.device.type} rank{'s' * (ranks.world > 1)}"
        + (f" in groups of {ranks.size}" if ranks.size < ranks.world else "")
        + f", {precision}"
        + (f", {split / total:.0%} of weights held in 16 bits" if split else ""),
        f"kernels: {describe_kernels(ranks.device)}; {steps}",
        f"model state per rank: {format_size(ours)}"
        + (f" and {format_size(away)} in {engine.config.nvme_path or 'host memory'}" if away else "")
        + f", against {format_size(ddp)} under DDP"
        + (f" (not counting the state of {', '.join(uncounted)})" if uncounted else ""),
        *([f"CUDA graphs: {len(engine.graphs.blocks)} blocks"] if engine.graphs and engine.graphs.blocks else []),
        *_describe_activations(engine),
        *_describe_hosts(engine),
    ]


def _describe_activations(engine: Engine) -> list[str]:
    tilings, lines = [each.tiling for each in engine.recomputed if each.tiling is not None], []
    if tilings:
        kinds = Counter(type(tiling.module).__name__ for tiling in tilings)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        lines.append(f"in tiles, beyond {tilings[0].tokens} tokens: {counts}")
    if engine.activations is not None:
        lines.append(f"checkpoints' inputs wait for backward in {engine.config.nvme_path or 'host memory'}")
    return lines


def _describe_hosts(engine: Engine) -> list[str]:
    ranks, cores, hosts = engine.ranks, engine.cpu_runtime.cores, len(engine.cpu_runtime.roster.ranks)
    lines = [f"cores{' of the first host' * (hosts > 1)}: {cores.description}"] if cores else []
    if ranks.world > 1 and ranks.device.type == "cpu":
        route = "gloo"
        if len(ranks.hosts) < ranks.size:
            alone = ranks.shares_memory and ranks.size == ranks.world
            route = "shared memory" if alone else "shared memory where they can, and gloo otherwise"
            if hosts > 1:
                route = f"shared memory on each of {hosts} hosts, and gloo between them"
        elif hosts > 1:
            route = f"gloo, on {hosts} hosts"
        lines.append(f"ranks talk through {route}")
    return lines
