"""How a failure to read or write a checkpoint is reported."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class CheckpointError(RuntimeError):
    """A checkpoint can't be read or written. The message names the file or the parameter."""


class UnsafeCheckpointError(CheckpointError, pickle.UnpicklingError):
    """It is also an `UnpicklingError`, which torch.load raises and code written for DDP may catch."""


def not_written(path: object, cause: object) -> CheckpointError:
    return CheckpointError(f"Cannot write {path}: {cause}. What was saved before is unchanged.")


def damaged(path: object, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged, cut short or no checkpoint: {cause}. Use another checkpoint or copy.")


@contextmanager
def parsing(path: object) -> Iterator[None]:
    """Turn any error into a `CheckpointError`: damaged bytes can make a parser raise nearly anything."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or 'it does not exist'}.") from error
    except Exception as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error


@contextmanager
def raising_together(gather: Callable[[str | None], list[str | None]]) -> Iterator[None]:
    """If the block fails on one rank, all raise, and none is left waiting."""
    try:
        yield
    except Exception as error:
        gather(str(error))
        raise
    for rank, message in enumerate(gather(None)):
        if message is not None:
            raise CheckpointError(f"Rank {rank} can't resume: {message}")
