"""The half of the strategy that saves and loads."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder, gather_objects, require_own_files
from speed_strategy.checkpoint.errors import raising_together
from speed_strategy.checkpoint.frozen import FrozenWeights, aliases, excuse, hidden, require_same_base
from speed_strategy.checkpoint.integrity import WHOLE, checking_download, part_of, require_intact_if_local
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.names import parameter_names, renumbered
from speed_strategy.checkpoint.replacing import remove
from speed_strategy.checkpoint.sharded.background import Background
from speed_strategy.checkpoint.sharded.writing import Save
from speed_strategy.checkpoint.versions import notes_in, with_notes
from speed_strategy.config import SpeedConfig
from speed_strategy.lightning.model_checkpoint import following
from speed_strategy.zero.engine import Engine
from speed_strategy.zero.offload.mmap_weights import MmapWeights
from speed_strategy.zero.optim.sharded_optimizer import ShardedOptimizer
from speed_strategy.zero.params.init import give_values, shards_weights
from speed_strategy.zero.state_dict.full import sent_by_first_rank
from speed_strategy.zero.state_dict.lazy_tensor import copy_of
from speed_strategy.zero.state_dict.sharded import ShardedStateDict


class CheckpointingStrategy(DDPStrategy):
    config: SpeedConfig
    _engine: Engine | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._frozen: FrozenWeights | None = None
        self._reset()

    def _reset(self) -> None:
        """What lasts for one call of the Trainer."""
        # The next save takes these over from the making of its checkpoint.
        self._builder: StateDictBuilder | None = None
        self._left_out: dict[str, int] = {}
        self._to_verify: dict[str, int] = {}
        self._unread = storage.Unread()
        self._background: Background | None = None
        self._until_setup, self._until_teardown = ExitStack(), ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's workers are sent the trainer, if `collate_fn` is a method of a DataModule."""
        idle = object.__new__(type(self))
        idle._reset()
        return super().__getstate__() | vars(idle)

    def _check_checkpoint_io(self) -> None:
        require_own_files(self.config, None if self._has_own_io() else self.checkpoint_io)

    def _start_checkpoints(self, engine: Engine, trainer: pl.Trainer, fitting: bool) -> None:
        self._until_setup.close()
        if self._to_verify:
            require_same_base(self._module, self._to_verify, engine, self._gather)
        if not self.config.save_frozen:
            self._frozen_weights().start(engine, self._gather)
        if fitting and self._has_own_io():
            if self.config.background_save:
                self._background = Background(self.world_size, self._timeout or default_pg_timeout)
                self._until_teardown.callback(self._background.close)
            self._until_teardown.enter_context(following(trainer, self._background))

    def _end_checkpoints(self) -> None:
        with self._until_setup, self._until_teardown:
            self._reset()

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._begin_checkpoint()
        return self._model_state(lambda _: nullcontext())

    def _begin_checkpoint(self) -> None:
        engine = self._engine
        self._builder = self._new_builder()
        self._left_out = {} if self.config.save_frozen else self._frozen_weights().unchanged(engine, self._gather)

    def _model_state(self, showing: Callable[[ShardedStateDict | None], AbstractContextManager]) -> dict[str, Any]:
        """`showing` may give the model other tensors meanwhile."""
        assert self._builder is not None
        with hidden(self._module, self._left_out), showing(self._builder.shards):
            return self._builder.model_state(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        self._builder = self._builder or self._new_builder()
        state = self._builder.optimizer_state(optimizer)
        return super().optimizer_state(optimizer) if state is None else state

    def _new_builder(self) -> StateDictBuilder:
        return StateDictBuilder(self.config, self._engine, self.global_rank, self.world_size)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        builder, left_out, self._builder, self._left_out = (
            self._builder or self._new_builder(),
            self._left_out,
            None,
            {},
        )
        if self.config.checkpoint == "sharded":
            optimizers = self.optimizers if "optimizer_states" in checkpoint else []
            names = [parameter_names(self._module, optimizer) for optimizer in optimizers]
            checkpoint = with_notes(checkpoint, parameters=names, frozen=left_out)
            self._save_sharded(builder.plan_folder(checkpoint, filepath, storage_options, self.broadcast))
        elif not self._has_own_io() or storage_options is not None:
            super().save_checkpoint(with_notes(checkpoint, frozen=left_out), filepath, storage_options)
        elif self.is_global_zero:
            storage.save_file(with_notes(checkpoint, frozen=left_out), Location.of(filepath))

    def _save_sharded(self, save: Save) -> None:
        if self._background is None:
            save.write()
            return
        self._background.write(save, self._module.global_step)
        # After this one, Lightning has SLURM end the job.
        if save.target.name.startswith("hpc_ckpt_"):
            self._background.finish()

    def remove_checkpoint(self, filepath: _PATH) -> None:
        if not self._has_own_io():
            super().remove_checkpoint(filepath)
        elif self.is_global_zero and self._background is not None:
            self._background.afterwards(target := Location.of(filepath), partial(remove, target))
        elif self.is_global_zero:
            remove(Location.of(filepath))

    # Loading

    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        if self._background is not None:
            self._background.finish()
        part = part_of(checkpoint_path, self.global_rank, self._gather) if self._resumes(checkpoint_path) else WHOLE
        with self._together(checkpoint_path):
            if str(checkpoint_path).startswith(("http://", "https://")):
                with checking_download(str(checkpoint_path)):
                    # Lightning would trust a download.
                    return super().load_checkpoint(checkpoint_path, weights_only=weights_only is not False)
            asynchronous = type(self.checkpoint_io) is AsyncCheckpointIO
            if self._has_own_io() or (asynchronous and Location.of(checkpoint_path).is_folder()):
                checkpoint = storage.load(Location.of(checkpoint_path), weights_only, part=part)
                self._unread.note(checkpoint)
                return checkpoint
            require_intact_if_local(checkpoint_path, part)
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Lightning has just dropped the checkpoint, so what is left of it is in user code's hands.
        if args == ("_CheckpointConnector.resume_end",):
            self._unread.read_those_kept()
        super().barrier(*args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, state_dict = self._module, checkpoint["state_dict"]
        with self._together(checkpoint), ExitStack() as stack:
            if left_out := notes_in(checkpoint, "frozen"):
                state_dict = self._expect_left_out(checkpoint, left_out, strict, stack)
            if self._engine is None:
                mmap = self._mmap()
                unread = sent_by_first_rank(module, self.config) if mmap and not self.is_global_zero else []
                # Loading into a meta tensor would do nothing.
                give_values(module, mmap, self.is_global_zero)
                state_dict = storage.skipping(state_dict, {name: module.get_parameter(name) for name in unread})
                stack.enter_context(self.model_sharded_context())
                if not self.config.save_frozen and self.is_global_zero:
                    stack.enter_context(self._frozen_weights().loading())
            module.load_state_dict(state_dict, strict=strict)

    def _expect_left_out(
        self, checkpoint: Mapping[str, Any], left_out: dict[str, int], strict: bool, loading: ExitStack
    ) -> dict[str, Any]:
        """The state dict to load."""
        state_dict, names = copy.copy(checkpoint["state_dict"]), aliases(self._module, left_out)
        # WeightAveraging has put its averages here, and next loads the weights that training goes on from.
        if "current_model_state" in checkpoint and self._module.trainer.state.fn == TrainerFn.FITTING:
            for name in names:
                state_dict.pop(name, None)
        (loading if self._engine else self._until_setup).enter_context(excuse(self._module, names))
        if strict and self._engine is None:
            self._to_verify = {name: bits for name, bits in left_out.items() if name not in state_dict}
        return state_dict

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        names, loads = notes_in(checkpoint, "parameters") or [], []
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        with self._together(checkpoint):
            for index, (optimizer, state) in enumerate(pairs):
                if index < len(names):
                    state = renumbered(state, names[index], self._module, optimizer)
                if (sharded := self._sharded(optimizer)) is not None:
                    loads.append(sharded.state.prepare_to_load(state))
                else:
                    loads.append(partial(self._load_full, optimizer, tree_map_only(Tensor, copy_of, state)))
        for load in loads:
            load()

    def _load_full(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)
        _optimizers_to_device([optimizer], self.root_device)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        mmap = self._mmap()
        with mmap.building() if mmap else nullcontext():
            yield

    # What both need

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _has_own_io(self) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO

    def _mmap(self) -> MmapWeights | None:
        return MmapWeights(self.config) if shards_weights(self.config, self.root_device, self.world_size) else None

    def _sharded(self, optimizer: Optimizer) -> ShardedOptimizer | None:
        return self._engine.partition.sharded.get(optimizer) if self._engine else None

    def _frozen_weights(self) -> FrozenWeights:
        if self._frozen is None or self._frozen.model is not self._module:
            self._frozen = FrozenWeights(self._module)
        return self._frozen

    def _gather(self, value: Any) -> list[Any]:
        return gather_objects(self.world_size, value)

    def _together(self, source: object) -> AbstractContextManager[None]:
        return raising_together(self._gather) if self._resumes(source) else nullcontext()

    def _resumes(self, source: object) -> bool:
        """The Trainer resumes on all ranks, from a path and then from its contents. User code may load on one alone."""
        trainer = None if self.lightning_module is None else self.lightning_module._trainer
        if trainer is None or trainer.state.status != TrainerStatus.RUNNING:
            return False
        connector = trainer._checkpoint_connector
        about_to_load = self._engine is None and not connector._loaded_checkpoint
        return source is (connector._ckpt_path if about_to_load else connector._loaded_checkpoint)
