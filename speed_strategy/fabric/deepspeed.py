"""Applies a DeepSpeed config under Fabric, where the loop is the user's."""

from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from speed_strategy.deepspeed_config import Translation
from speed_strategy.deepspeed_config.scheduler import ConfigScheduler

_SCHEDULED: WeakSet[Optimizer] = WeakSet()


def check_loop(config: Translation, world_size: int) -> None:
    config.batches.check_accumulation(1, world_size, "Fabric leaves accumulating to your loop (no_backward_sync)")
    for name, (key, _) in config.techniques.items():
        raise ValueError(f"{config.source.label(key)} needs {name}, which is for the Trainer and Composer. Remove it.")
    config.note_if_unclipped()
    if config.batches.total or config.batches.micro:
        config.source.notes.append("the batch size is your DataLoader's, whatever the DeepSpeed config says")


def make_optimizer(
    config: Translation, model: nn.Module | Optimizer, total_steps: int | None
) -> tuple[Optimizer, LRScheduler | None]:
    if isinstance(model, Optimizer):
        optimizer = model
    elif config.optimizer is not None:
        optimizer = config.optimizer.build(model)
    else:
        raise ValueError(f"There is no optimizer in {config.source.name}. Pass your own in place of the model.")
    if config.scheduler is None:
        return optimizer, None
    if config.optimizer is not None:  # Now, since a scheduler may change the betas.
        config.optimizer.check(optimizer, "your optimizer")
    _SCHEDULED.add(optimizer)
    return optimizer, ConfigScheduler(optimizer, config.scheduler.schedule(lambda: total_steps))


def check_optimizer(config: Translation, optimizer: Optimizer) -> None:
    if optimizer in _SCHEDULED:
        return
    if config.optimizer is not None:
        config.optimizer.check(optimizer, "the optimizer given to Fabric")
    if config.scheduler is None:
        return
    if not config.scheduler.is_all_auto:
        raise ValueError(
            f"{config.source.label('scheduler')} is for your loop to step. Remove it, or get it before setup: "
            "optimizer, scheduler = fabric.strategy.configure_optimizers(optimizer)."
        )
    config.source.notes.append(f"{config.source.label('scheduler')} is unused: only your loop's scheduler counts")
