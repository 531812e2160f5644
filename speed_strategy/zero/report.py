"""The lines printed at the start of a fit."""

from torch.optim import Adam, AdamW, Optimizer

from speed_strategy.ops import FusedAdamW
from speed_strategy.ops.backend import describe_kernels
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.plan import parameters_of


def model_state_bytes(engine: Engine, accumulating: bool) -> tuple[int, int]:
    """Weights, gradients and Adam's moments on one rank: under this engine, and under DDP."""
    ranks, config = engine.ranks.size, engine.config
    ours = ddp = sum(param.numel() * param.element_size() for param in engine.model.parameters())
    moments = {param: 2 for o in engine.optimizers if _is_adam(o) for param in parameters_of(o)}
    for bucket in engine.partition.buckets:
        size, width = sum(slot.shape.numel() for slot in bucket.slots), bucket.slots[0].dtype.itemsize
        state = sum(moments.get(slot.param, 0) * slot.shape.numel() * width for slot in bucket.slots)
        # DDP holds each gradient twice: in `.grad` and in its buckets.
        ddp += state + size * width * min(ranks, 2)
        if ranks > 1:
            ours += size * bucket.gradients.dtype.itemsize // ranks
        if bucket.optimizer is None:
            ours += state + size * width
            continue
        ours += state // ranks + bucket.weights.bytes_beyond_fp32()
        if ranks == 1 or config.stage == 1 or (accumulating and config.accumulate_locally):
            ours += size * (2 if bucket.weights.split_here and not accumulating else width)
    return ours, ddp


def describe(engine: Engine, precision: str, accumulating: bool) -> list[str]:
    ranks, partition = engine.ranks, engine.partition
    split = sum(slot.shape.numel() for b in partition.buckets if b.weights.split_here for slot in b.slots)
    total = sum(param.numel() for param in engine.model.parameters())
    ours, ddp = model_state_bytes(engine, accumulating)
    steps = "; ".join(f"{type(optimizer).__name__}: {mode.value}" for optimizer, mode in partition.plan.modes.items())
    return [
        f"stage {engine.config.stage} on {ranks.size} {ranks.device.type} rank{'s' * (ranks.size > 1)}, {precision}"
        + (f", {split / total:.0%} of weights held in 16 bits" if split else ""),
        f"kernels: {describe_kernels(ranks.device)}; {steps}",
        f"model state per rank: {_size(ours)}, against {_size(ddp)} under DDP"
        + ("" if all(map(_is_adam, engine.optimizers)) else " (optimizer state not counted, but for Adam's)"),
    ]


def _is_adam(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, Adam | AdamW | FusedAdamW)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
