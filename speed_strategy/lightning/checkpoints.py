"""The part of the strategy that saves and loads, and what it changes in the Trainer and in ModelCheckpoint for that."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder
from speed_strategy.checkpoint.errors import CheckpointError
from speed_strategy.checkpoint.frozen import aliases, excuse, hidden
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import notes_in, parameter_names, renumbered, with_notes
from speed_strategy.hosts.topology import format_numbers
from speed_strategy.overrides import overriding
from speed_strategy.runtime import Checkpoints, PathLike, Runtime

from . import _compat
from ._compat import pl
from .launching import LaunchingStrategy

_REMEDY = "Only the first host writes a checkpoint file. Keep checkpoints in a folder that all hosts share."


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

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self.world_size > 1 and self.lightning_module is not None:
            _compat.adopt(_compat.checkpoint_connector(self._module.trainer), CheckpointConnector)

    def _start_checkpoints(self, fitting: bool) -> None:
        self._until_setup.close()
        self.checkpoints.watch_frozen(self._module, self._to_verify)
        if fitting and self._has_own_io():
            self.checkpoints.start_background()
            self._until_teardown.callback(self.checkpoints.stop_background)
            for callback in self._model_checkpoints():
                self._keep_in_order(callback)

    def _model_checkpoints(self) -> list[pl.callbacks.ModelCheckpoint]:
        callbacks = self._module.trainer.checkpoint_callbacks
        return [callback for callback in callbacks if isinstance(callback, pl.callbacks.ModelCheckpoint)]

    def _keep_in_order(self, callback: pl.callbacks.ModelCheckpoint) -> None:
        """It goes past the strategy to ask whether a file exists, and to make `last.ckpt` a link."""
        if self.config.background_save:
            exists = partial(_exists, self.checkpoints, callback.file_exists)
            self._until_teardown.enter_context(overriding(callback, file_exists=exists))
        if callback.save_last == "link":
            self._until_teardown.enter_context(_linking_first(callback, self.runtime, self.checkpoints))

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
        write = partial(self._write_file, storage_options=storage_options)
        if self.runtime.is_on_its_own:
            names_of_last = [callback.CHECKPOINT_NAME_LAST for callback in self._model_checkpoints()]
            usual = pl.callbacks.ModelCheckpoint.CHECKPOINT_NAME_LAST
            self.checkpoints.save_after_failure(checkpoint, filepath, (usual, *names_of_last), write)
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


class CheckpointConnector(_compat.CheckpointConnector):
    """Hosts that share no folder may find different checkpoints, and a run that has lost a rank has only weights."""

    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        strategy: Any = self.trainer.strategy
        if strategy.runtime.damage is None:
            return super().dump_checkpoint(*args, **kwargs)
        surviving = partial(strategy.checkpoints.surviving_state_dict, self.trainer.lightning_module)
        with overriding(strategy, lightning_module_state_dict=surviving):
            return super().dump_checkpoint(weights_only=True)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        gather = self.trainer.strategy.runtime.gather
        paths = gather(str(checkpoint_path or ""))
        if any(paths) and not all(paths):
            without = format_numbers(rank for rank, path in enumerate(paths) if not path)
            raise CheckpointError(f"Some ranks resume from {max(paths)}, but these have none: {without}. {_REMEDY}")
        super()._restore_modules_and_callbacks(checkpoint_path, *args, **kwargs)
        if not checkpoint_path or self.trainer.state.fn != pl.trainer.states.TrainerFn.FITTING:
            return
        steps = gather(self._loaded_checkpoint.get("global_step"))
        for rank, step in enumerate(steps):
            if step != steps[0]:
                raise CheckpointError(
                    f"{paths[0]} is at step {steps[0]} for rank 0, but {paths[rank]} is at step {step} for rank "
                    f"{rank}. {_REMEDY}"
                )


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

    return _compat.replacing_links(callback, remove_unless_linked, relink)
