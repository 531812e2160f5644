"""What ModelCheckpoint does to files past the strategy: it asks whether they exist, and makes `last.ckpt` a link."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import link
from speed_strategy.checkpoint.sharded.background import Background
from speed_strategy.overrides import overriding


@contextmanager
def following(trainer: pl.Trainer, background: Background | None) -> Iterator[None]:
    """For this block, the trainer's callbacks keep to the order of the saves."""
    with ExitStack() as stack:
        for callback in (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)):
            if background is not None:
                stack.enter_context(
                    overriding(callback, file_exists=partial(_exists, background, callback.file_exists))
                )
            if callback.save_last == "link":
                stack.enter_context(_linking_first(callback, trainer, background))
        yield


def _exists(background: Background, exists: Callable[..., bool], path: str, trainer: pl.Trainer) -> bool:
    background.wait_for(Location.of(path))
    return exists(path, trainer)


@contextmanager
def _linking_first(callback: ModelCheckpoint, trainer: pl.Trainer, background: Background | None) -> Iterator[None]:
    """Lightning removes the old checkpoint and then the link to it. A kill in between would leave no `last.ckpt`."""
    remove, linked = callback._remove_checkpoint, None
    held_back: list[str] = []

    def remove_unless_linked(trainer: pl.Trainer, path: str) -> None:
        if path == linked:
            held_back.append(path)
        else:
            remove(trainer, path)

    def relink(trainer: pl.Trainer, path: str, link_path: str) -> None:
        nonlocal linked
        if getattr(trainer.strategy, "damage", None) is not None:  # The link stays at a checkpoint that can be resumed.
            return
        linked, source, target = path, Location.of(path), Location.of(link_path)
        if trainer.is_global_zero and source != target:
            if background is None:
                link(source, target)
            else:
                background.afterwards(target, partial(link, source, target))
        while held_back:
            if (old := held_back.pop()) != path:
                remove(trainer, old)
        trainer.strategy.barrier()

    with overriding(callback, _remove_checkpoint=remove_unless_linked, _link_checkpoint=relink):
        yield
