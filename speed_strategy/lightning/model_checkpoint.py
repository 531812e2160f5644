"""What ModelCheckpoint does to files past the strategy: it asks whether they exist, and makes `last.ckpt` a link."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from speed_strategy.overrides import overriding
from speed_strategy.runtime import Checkpoints, Runtime

from ._compat import pl, replacing_links


@contextmanager
def following(trainer: pl.Trainer, runtime: Runtime, checkpoints: Checkpoints) -> Iterator[None]:
    """For this block, the trainer's callbacks keep to the order of the saves."""
    callbacks = (each for each in trainer.checkpoint_callbacks if isinstance(each, pl.callbacks.ModelCheckpoint))
    with ExitStack() as stack:
        for callback in callbacks:
            if runtime.config.background_save:
                exists = partial(_exists, checkpoints, callback.file_exists)
                stack.enter_context(overriding(callback, file_exists=exists))
            if callback.save_last == "link":
                stack.enter_context(_linking_first(callback, runtime, checkpoints))
        yield


def _exists(checkpoints: Checkpoints, exists: Callable[..., bool], path: str, trainer: pl.Trainer) -> bool:
    checkpoints.wait_for(path)
    return exists(path, trainer)


def _linking_first(
    callback: pl.callbacks.ModelCheckpoint, runtime: Runtime, checkpoints: Checkpoints
) -> AbstractContextManager[None]:
    """Lightning removes the old checkpoint and then the link to it. A kill in between would leave no `last.ckpt`."""
    linked = None
    held_back: list[str] = []

    def remove_unless_linked(remove: Callable[..., None], trainer: pl.Trainer, path: str) -> None:
        held_back.append(path) if path == linked else remove(trainer, path)

    def relink(remove: Callable[..., None], trainer: pl.Trainer, path: str, link_path: str) -> None:
        nonlocal linked
        if runtime.damage is not None:  # The link stays at a checkpoint that can be resumed.
            return
        linked = path
        checkpoints.link(path, link_path)
        while held_back:
            if (old := held_back.pop()) != path:
                remove(trainer, old)
        trainer.strategy.barrier()

    return replacing_links(callback, remove_unless_linked, relink)
