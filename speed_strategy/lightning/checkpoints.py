"""The part of the strategy that saves and loads."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder
from speed_strategy.checkpoint.frozen import aliases, excuse, hidden
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in, parameter_names, renumbered, with_notes
from speed_strategy.runtime import Checkpoints, Runtime
from speed_strategy.runtime.checkpoints import PathLike

from . import _compat
from ._compat import pl
from .launching import LaunchingStrategy
from .model_checkpoint import following


class CheckpointingStrategy(LaunchingStrategy):
    runtime: Runtime
    checkpoints: Checkpoints

    def _reset(self) -> None:
        """What lasts for one call of the Trainer."""
        # The next save takes these over from the making of its checkpoint.
        self._builder: StateDictBuilder | None = None
        self._left_out: dict[str, int] = {}
        self._to_verify: dict[str, int] = {}
        self._unread = storage.Unread()
        self._until_setup, self._until_teardown = ExitStack(), ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers are sent the trainer, if `collate_fn` is a method of a DataModule."""
        idle = object.__new__(type(self))
        idle._reset()
        return super().__getstate__() | vars(idle)

    def _start_checkpoints(self, trainer: pl.Trainer, fitting: bool) -> None:
        self._until_setup.close()
        self.checkpoints.watch_frozen(self._module, self._to_verify)
        if fitting and self._has_own_io():
            self.checkpoints.start_background()
            self._until_teardown.callback(self.checkpoints.stop_background)
            self._until_teardown.enter_context(following(trainer, self.runtime, self.checkpoints))

    def _end_checkpoints(self) -> None:
        with self._until_setup, self._until_teardown:
            self._reset()

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self.begin_checkpoint()
        return self.model_state(lambda _: nullcontext())

    def begin_checkpoint(self) -> None:
        self._builder, self._left_out = self.checkpoints.builder(), self.checkpoints.left_out(self._module)

    def model_state(self, showing: Callable[[Any], AbstractContextManager]) -> dict[str, Any]:
        """`showing` gets the sharded state dict, if there is one, and may give the model other tensors meanwhile."""
        assert self._builder is not None
        with hidden(self._module, self._left_out), showing(self._builder.shards):
            return self._builder.model_state(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = _compat.bare_optimizer(optimizer)
        self._builder = self._builder or self.checkpoints.builder()
        state = self._builder.optimizer_state(optimizer)
        return super().optimizer_state(optimizer) if state is None else state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        builder, left_out = self._builder or self.checkpoints.builder(), self._left_out
        self._builder, self._left_out = None, {}
        write = partial(self._write_file, storage_options)
        if self.runtime.is_on_its_own:
            self.checkpoints.save_after_failure(checkpoint, filepath, self._names_of_last(), write)
        elif self.config.checkpoint == "sharded":
            optimizers = self.optimizers if "optimizer_states" in checkpoint else []
            names = [parameter_names(self._module, optimizer) for optimizer in optimizers]
            checkpoint, step = with_notes(checkpoint, parameters=names, frozen=left_out), self._module.global_step
            self.checkpoints.save_folder(builder, checkpoint, filepath, storage_options, self.broadcast, step)
            # After this one, Lightning has SLURM end the job.
            if Location.of(filepath).name.startswith("hpc_ckpt_"):
                self.checkpoints.finish()
        elif self.is_global_zero:
            write(with_notes(checkpoint, frozen=left_out), filepath)

    def _write_file(self, storage_options: Any, checkpoint: dict[str, Any], path: Any) -> None:
        if self._has_own_io() and storage_options is None:
            self.checkpoints.save_file(checkpoint, path)
        else:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _names_of_last(self) -> tuple[str, ...]:
        kind = pl.callbacks.ModelCheckpoint
        callbacks = (each for each in self._module.trainer.checkpoint_callbacks if isinstance(each, kind))
        return kind.CHECKPOINT_NAME_LAST, *(callback.CHECKPOINT_NAME_LAST for callback in callbacks)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.runtime.damage is None:  # Otherwise, what has just been saved can't be resumed from.
            self.checkpoints.remove(filepath) if self._has_own_io() else super().remove_checkpoint(filepath)

    # Loading

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        def reads_itself() -> bool:
            asynchronous = type(self.checkpoint_io) is pl.plugins.AsyncCheckpointIO
            return self._has_own_io() or (asynchronous and Location.of(checkpoint_path).is_folder())

        together = self._resumes(checkpoint_path)
        checkpoint = self.checkpoints.open(
            checkpoint_path, weights_only, together, super().load_checkpoint, reads_itself
        )
        self._unread.note(checkpoint)
        return checkpoint

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Lightning has just dropped the checkpoint, so what is left of it is in user code's hands.
        if args == (_compat.AFTER_RESUME,):
            self._unread.read_those_kept()
        super().barrier(*args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, state_dict = self._module, checkpoint["state_dict"]
        with self.checkpoints.raising_together(self._resumes(checkpoint)), ExitStack() as stack:
            if left_out := notes_in(checkpoint, "frozen"):
                state_dict = self._expect_left_out(checkpoint, left_out, strict, stack)
            if not self.runtime.is_running:
                state_dict = stack.enter_context(self.checkpoints.loading_before_start(module, state_dict))
            module.load_state_dict(state_dict, strict=strict)

    def _expect_left_out(
        self, checkpoint: Mapping[str, Any], left_out: dict[str, int], strict: bool, loading: ExitStack
    ) -> dict[str, Any]:
        """The state dict to load."""
        state_dict, names = copy.copy(checkpoint["state_dict"]), aliases(self._module, left_out)
        # WeightAveraging has put its averages here, and next loads the weights that training goes on from.
        fitting = self._module.trainer.state.fn == pl.trainer.states.TrainerFn.FITTING
        if "current_model_state" in checkpoint and fitting:
            for name in names:
                state_dict.pop(name, None)
        (loading if self.runtime.is_running else self._until_setup).enter_context(excuse(self._module, names))
        if strict and not self.runtime.is_running:
            self._to_verify = {name: bits for name, bits in left_out.items() if name not in state_dict}
        return state_dict

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        names, loads = notes_in(checkpoint, "parameters") or [], []
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        with self.checkpoints.raising_together(self._resumes(checkpoint)):
            for index, (optimizer, state) in enumerate(pairs):
                if index < len(names):
                    state = renumbered(state, names[index], self._module, optimizer)
                loads.append(self.checkpoints.read_optimizer(optimizer, state))
        for load in loads:
            load()
        unsharded = [optimizer for optimizer in self.optimizers if not self.runtime.shards(optimizer)]
        _compat.fabric.optimizers_to_device(unsharded, self.root_device)

    def model_sharded_context(self) -> AbstractContextManager:  # type: ignore[override]
        return self.runtime.building()

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _resumes(self, source: object) -> bool:
        """The Trainer resumes on all ranks, from a path and then from its contents. User code may load on one alone."""
        return _compat.is_resumed_from(self.lightning_module, source, self.runtime.is_running)
