"""The lines printed at the start of a fit."""

from speed_strategy.ops.backend import describe_kernels
from speed_strategy.ops.master import EXTRA_DTYPES
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.known_optimizers import state_bytes
from speed_strategy.zero.sharded_weights import ShardedWeights


def model_state_bytes(engine: Engine, accumulating: bool) -> tuple[int, int, int]:
    """Weights, gradients and optimizer state on one rank: on its device, offloaded, and under DDP."""
    ranks, config, partition = engine.ranks, engine.config, engine.partition
    ours = ddp = sum(param.numel() * param.element_size() for param in engine.model.parameters())
    moments = {param: size for o in engine.optimizers for param, size in (state_bytes(o) or {}).items()}
    # What Placement calls them, before they are divided among the ranks.
    state = shares = 0
    for bucket in partition.all_buckets:
        size, width = sum(slot.shape.numel() for slot in bucket.slots), bucket.slots[0].dtype.itemsize
        half = bucket.weights.half_dtype
        weights = size * (width if half is None else 2)
        ours -= size * width
        state += 0 if half is None else size * EXTRA_DTYPES[half].itemsize
        if isinstance(bucket.weights, ShardedWeights):
            shares += weights
        else:
            ours += weights
        if not bucket.trained:
            continue
        own_moments = sum(moments.get(slot.param, 0) for slot in bucket.slots)
        # DDP holds each gradient twice: in `.grad` and in its buckets.
        ddp += own_moments + size * width * min(ranks.world, 2)
        shares += size * bucket.gradients.dtype.itemsize * partition.reduces
        if bucket.optimizer is None:
            ours += own_moments + size * width
            continue
        state += own_moments
        if not partition.reduces or config.stage == 1 or (accumulating and config.accumulate_locally):
            ours += size * width if accumulating else weights
    away = (state * partition.placement.offloads_state + shares * partition.placement.offloads_shares) // ranks.size
    return ours + (state + shares) // ranks.size - away, away, ddp


def describe(engine: Engine, precision: str, accumulating: bool) -> list[str]:
    ranks, partition = engine.ranks, engine.partition
    split = sum(slot.shape.numel() for b in partition.all_buckets if b.weights.half_dtype for slot in b.slots)
    total = sum(param.numel() for param in engine.model.parameters())
    ours, away, ddp = model_state_bytes(engine, accumulating)
    steps = "; ".join(f"{type(optimizer).__name__}: {mode.value}" for optimizer, mode in partition.plan.modes.items())
    uncounted = [type(optimizer).__name__ for optimizer in engine.optimizers if state_bytes(optimizer) is None]
    return [
        f"stage {engine.config.stage} on {ranks.world} {ranks.device.type} rank{'s' * (ranks.world > 1)}"
        + (f" in groups of {ranks.size}" if ranks.size < ranks.world else "")
        + f", {precision}"
        + (f", {split / total:.0%} of weights held in 16 bits" if split else ""),
        f"kernels: {describe_kernels(ranks.device)}; {steps}",
        f"model state per rank: {_size(ours)}"
        + (f" and {_size(away)} in {engine.config.nvme_path or 'host memory'}" if away else "")
        + f", against {_size(ddp)} under DDP"
        + (f" (not counting the state of {', '.join(uncounted)})" if uncounted else ""),
        *_describe_hosts(engine),
    ]


def _describe_hosts(engine: Engine) -> list[str]:
    ranks, cores, hosts = engine.ranks, engine.surroundings.cores, len(engine.surroundings.roster.ranks)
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


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
