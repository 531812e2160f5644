"""A Composer run's `last.ckpt`. It has a Lightning run's layout, so that either backend resumes the other.

Composer's own state is under `state`, as plain values: the file that Composer would write loads only by running code.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import lightning
import torch
from composer import Trainer
from composer.callbacks import CheckpointSaver
from composer.core import Event, State
from composer.loggers import Logger
from composer.utils import dist
from torch import nn
from torch.optim import Optimizer

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.frozen import FrozenWeights, hidden, require_same_base
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in, with_notes
from speed_strategy.composer import named_state
from speed_strategy.composer.state import is_first_rank, require_intact_on_all_ranks
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.run.progress import RunProgress

# Where Lightning keeps the loss scale.
_SCALER = "MixedPrecision"


class LeftOut:
    """The frozen weights that checkpoints leave out, under `speed.save_frozen=false`."""

    def __init__(self, model: nn.Module, save_frozen: bool) -> None:
        self._model, self._weights = model, None if save_frozen else FrozenWeights(model)
        self._to_verify: dict[str, int] = {}

    def loading(self, left_out: dict[str, int]) -> AbstractContextManager:
        self._to_verify = left_out
        return self._weights.loading() if self._weights and is_first_rank() else nullcontext()

    def start(self, state: State) -> None:
        if self._to_verify:
            require_same_base(self._model, self._to_verify, state.runtime.engine, _gather)
            self._to_verify = {}
        if self._weights:
            self._weights.start(state.runtime.engine, _gather)

    def now(self, state: State) -> dict[str, int]:
        return self._weights.unchanged(state.runtime.engine, _gather) if self._weights else {}


def epochs_done(state: State) -> float | None:
    """Those of the user's own loader, if it has a length."""
    batches, now = state.dataloader_len, state.timestamp
    return int(now.epoch) + int(now.batch_in_epoch) / int(batches) if batches is not None and int(batches) else None


def _gather(value: Any) -> list[Any]:
    return gather_objects(dist.get_world_size(), value)


def _bare_model(state: State) -> nn.Module:
    return state.model.module if state.is_model_ddp else state.model


class Saver(CheckpointSaver):
    """It has Composer's type because EMA puts its weights in the model when one of those is about to save."""

    def __init__(
        self,
        progress: RunProgress,
        is_due: Callable[[State, Event], bool],
        entries: Callable[[int], dict[str, Any]],
        optimizer: Optimizer,
        frozen: LeftOut,
    ) -> None:
        super().__init__(save_interval=is_due, latest_filename=None)
        self._progress, self._entries, self._optimizer = progress, entries, optimizer
        self._frozen = frozen
        progress.meet(dist.get_world_size())

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        if event == Event.EPOCH_START:  # The first at which the engine has the weights.
            self._frozen.start(state)
        if not self.save_interval(state, event) or not self._progress.prepare_to_save(step, state.model):
            return
        left_out = self._frozen.now(state)
        with hidden(_bare_model(state), left_out):
            saved = state.state_dict()
        entries = self._entries(step) | self._progress.checkpoint_entries(step, epochs_done(state))
        if dist.get_global_rank() == 0:
            checkpoint = self._checkpoint(state, saved) | with_notes(entries, frozen=left_out)
            for path in self._progress.paths(step):
                storage.save_file(checkpoint, Location.of(path))
        dist.barrier()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def _checkpoint(self, state: State, saved: dict[str, Any]) -> dict[str, Any]:
        if state.optimizers[0] is self._optimizer:
            (named,) = saved["optimizers"].values()
            moments = named_state.number(named, self._optimizer, _bare_model(state))
        else:  # SAM has wrapped it, and Composer saves only SAM's part.
            moments = self._optimizer.state_dict()
        counts = {key: n for key, n in saved["timestamp"]["Timestamp"].items() if not isinstance(n, timedelta)}
        kept = {key: saved[key] for key in ("model", "algorithms", "integrations")}
        return {
            "pytorch-lightning_version": lightning.__version__,
            "epoch": counts["epoch"] - (counts["batch_in_epoch"] == 0),
            "global_step": counts["batch"],
            "state_dict": saved["model"],
            "optimizer_states": [moments],
            "lr_schedulers": [],
            **({_SCALER: state.scaler.state_dict()} if state.precision.value == "amp_fp16" else {}),
            "state": kept | {"counts": counts},
        }


def resume(trainer: Trainer, optimizer: Optimizer, path: str, frozen: LeftOut) -> dict[str, Any]:
    """Returns the checkpoint."""
    require_intact_on_all_ranks(path)
    state, checkpoint = trainer.state, torch.load(path, map_location="cpu", weights_only=True)
    own = checkpoint.get("state", {})
    left_out = notes_in(checkpoint, "frozen") or {}
    with frozen.loading(left_out):
        # Given the saved algorithms, this would evaluate their stored text to add those that the recipe lacks.
        state.load_model_state({"model": dict(checkpoint["state_dict"])}, trainer.logger, strict=not left_out)
    (moments,) = checkpoint["optimizer_states"]
    if state.optimizers[0] is optimizer:
        state.load_optim_state({"optimizers": {type(optimizer).__qualname__: moments}})
    else:
        optimizer.load_state_dict(moments)
        state.optimizers[0].param_groups = optimizer.param_groups
    if checkpoint.get(_SCALER) and state.precision.value == "amp_fp16":
        state.scaler.load_state_dict(checkpoint[_SCALER])
    saved = dict(own.get("algorithms", ()))
    for algorithm in (algorithm for algorithm in state.algorithms if type(algorithm).__qualname__ in saved):
        algorithm.load_state_dict(saved[type(algorithm).__qualname__])
    counts = own.get("counts") or {"epoch": checkpoint["epoch"] + 1, "sample": checkpoint.get("sequences_seen", 0)}
    state.timestamp = state.timestamp.copy(**counts | {"batch": checkpoint["global_step"]})
    return checkpoint
