"""Saves and loads a run's state, whether or not it is sharded. The formats are in `speed_strategy.checkpoint`."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from speed_strategy._compat import tree_map_only
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.builder import StateDictBuilder
from speed_strategy.checkpoint.errors import raising_together
from speed_strategy.checkpoint.frozen import FrozenWeights, require_same_base
from speed_strategy.checkpoint.integrity import WHOLE, checking_download, part_of, require_intact_if_local
from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.notes import with_notes
from speed_strategy.checkpoint.replacing import link, remove
from speed_strategy.checkpoint.sharded.background import Background
from speed_strategy.runtime.run import Runtime
from speed_strategy.zero.offload.mmap_weights import MmapWeights, PagingOut
from speed_strategy.zero.params.init import give_values
from speed_strategy.zero.params.substitution import substituted
from speed_strategy.zero.salvage import LostParameter
from speed_strategy.zero.state_dict import load
from speed_strategy.zero.state_dict.full import sent_by_first_rank
from speed_strategy.zero.state_dict.lazy_tensor import copy_of

PathLike = str | os.PathLike[str]

_log = logging.getLogger("speed_strategy")


class Checkpoints:
    """It lives as long as its runtime. Where a method takes `together`, all ranks call it or else one rank alone."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._background: Background | None = None
        self._frozen: FrozenWeights | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_background": None}

    # Saves in the background. Whatever else touches their files has to keep to their order.

    def start_background(self) -> None:
        if self._runtime.config.background_save:
            trainer = self._runtime.trainer_info()
            self._background = Background(trainer.world_size, trainer.timeout)

    def stop_background(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()

    def finish(self) -> None:
        """Wait for every save."""
        if self._background is not None:
            self._background.finish()

    def wait_for(self, path: PathLike) -> None:
        if self._background is not None:
            self._background.wait_for(Location.of(path))

    def remove(self, path: PathLike) -> None:
        self._after_saves(target := Location.of(path), partial(remove, target))

    def link(self, path: PathLike, link_path: PathLike) -> None:
        if (source := Location.of(path)) != (target := Location.of(link_path)):
            self._after_saves(target, partial(link, source, target))

    def _after_saves(self, target: Location, action: Callable[[], None]) -> None:
        if self._runtime.trainer_info().rank == 0:
            action() if self._background is None else self._background.afterwards(target, action)

    # Saving

    def builder(self) -> StateDictBuilder:
        """Collects the state dicts of one checkpoint. A rank that is on its own can write only a single file."""
        runtime, trainer = self._runtime, self._runtime.trainer_info()
        config = runtime.config
        if runtime.is_on_its_own:
            config = replace(config, checkpoint="single", background_save=False)
        return StateDictBuilder(config, runtime.partitioned, trainer.rank, trainer.world_size)

    def live_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """What `optimizer.state_dict()` gives under DDP, or None if it isn't sharded. One rank may call this alone."""
        if (engine := self._runtime.engine) is None or not engine.shards(optimizer):
            return None
        on_host = engine.may_not_fit or engine.partition.placement.offloads_state
        return engine.partition.sharded[optimizer].state.live_state_dict(on_host)

    def save_folder(
        self,
        builder: StateDictBuilder,
        checkpoint: dict[str, Any],
        path: PathLike,
        storage_options: Any,
        broadcast: Callable[[Any], Any],
        step: int,
    ) -> None:
        """Write a sharded checkpoint. Saves of one `step` may be in the background at the same time."""
        save = builder.plan_folder(checkpoint, path, storage_options, broadcast)
        save.write() if self._background is None else self._background.write(save, step)

    def save_after_failure(
        self,
        checkpoint: dict[str, Any],
        path: PathLike,
        names_of_last: tuple[str, ...],
        write: Callable[[dict[str, Any], str], None],
    ) -> None:
        """Of the ranks that are on their own, the first that is alive writes. The others serve it their shards."""
        runtime, target = self._runtime, Location.of(path)
        dead = runtime.failure.dead if runtime.failure else frozenset()
        if not dead.issuperset(range(runtime.trainer_info().rank)):
            return
        self.wait_for(path)
        if runtime.damage is not None:
            checkpoint = with_notes(checkpoint, weights_only=asdict(runtime.damage))
            if target.exists() or target.name.startswith(names_of_last):
                # It must neither replace a checkpoint that can be resumed, nor be taken for the latest.
                target = target.parent / f"weights-only-{target.name}"
            _log.warning("speed: %s %s.", target, runtime.damage)
        write(checkpoint, str(target))

    @staticmethod
    def surviving_state_dict(model: nn.Module) -> dict[str, Any]:
        """Without the weights that a dead rank has taken along."""
        with substituted(model, {param: None for param in model.parameters() if type(param) is LostParameter}):
            return model.state_dict()

    # Frozen weights, which save_frozen=False leaves out

    def watch_frozen(self, model: nn.Module, to_verify: Mapping[str, int]) -> None:
        """Call once the model is partitioned. `to_verify` has the checksums of what a loaded checkpoint left out."""
        engine, gather = self._runtime.engine, self._runtime.gather
        assert engine is not None
        if to_verify:
            require_same_base(model, to_verify, engine, gather)
        if not self._runtime.config.save_frozen:
            self._frozen_weights(model).start(engine, gather)

    def left_out(self, model: nn.Module) -> dict[str, int]:
        """The names and checksums of the weights that a checkpoint made now would leave out."""
        runtime = self._runtime
        if runtime.config.save_frozen or runtime.is_on_its_own:
            return {}
        return self._frozen_weights(model).unchanged(runtime.engine, runtime.gather)

    def _frozen_weights(self, model: nn.Module) -> FrozenWeights:
        if self._frozen is None or self._frozen.model is not model:
            self._frozen = FrozenWeights(model)
        return self._frozen

    # Loading

    def raising_together(self, together: bool = True) -> AbstractContextManager[None]:
        """If the block raises on one rank, it raises on all."""
        return raising_together(self._runtime.gather) if together else nullcontext()

    def open(
        self,
        path: PathLike,
        weights_only: bool | None,
        together: bool,
        load_with_plugin: Callable[..., dict[str, Any]],
        reads_itself: Callable[[], bool],
        **options: Any,
    ) -> dict[str, Any]:
        """Check a checkpoint and open it. `options` are those of `storage.load`.

        `load_with_plugin` serves downloads, and every path unless the trainer leaves it to us: `reads_itself`.
        """
        self.finish()
        part = part_of(path, self._runtime.trainer_info().rank, self._runtime.gather) if together else WHOLE
        with self.raising_together(together):
            if str(path).startswith(("http://", "https://")):
                with checking_download(str(path)):
                    # Lightning would trust a download.
                    return load_with_plugin(path, weights_only=weights_only is not False)
            if reads_itself():
                return storage.load(Location.of(path), weights_only, part=part, **options)
            require_intact_if_local(path, part)
            return load_with_plugin(path, weights_only=weights_only)

    def writing_weights(self) -> AbstractContextManager:
        """Surround a load into weights that may be in mapped files, so that their pages don't pile up in memory."""
        may_be_mapped = self._runtime.config.stage in (3, "auto") and not self._runtime.is_running
        return PagingOut() if may_be_mapped else nullcontext()

    @contextmanager
    def loading_before_start(self, model: nn.Module, state_dict: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Surround the loading of the state dict that this gives, which lacks what rank 0 is going to send."""
        runtime, is_first = self._runtime, self._runtime.trainer_info().rank == 0
        unread = sent_by_first_rank(model, runtime.config) if runtime.may_shard_weights and not is_first else []
        self._give_values(model, is_first)
        state_dict = storage.skipping(state_dict, {name: model.get_parameter(name) for name in unread})
        watches = is_first and not runtime.config.save_frozen
        with runtime.building(), self._frozen_weights(model).loading() if watches else nullcontext():
            yield state_dict

    def load_model(self, model: nn.Module, state_dict: dict[str, Any], strict: bool, together: bool) -> None:
        """Ranks that load `together` during a run each read only their shards, and the weights stay sharded."""
        if together and (engine := self._runtime.engine) is not None:
            load.load_state_dict(engine, model, state_dict, strict)
            return
        self._give_values(model, initialises=True)
        with self._runtime.building():
            model.load_state_dict(state_dict, strict=strict)

    def _give_values(self, model: nn.Module, initialises: bool) -> None:
        """Replace the model's meta tensors, since loading into one would do nothing."""
        give_values(model, MmapWeights(self._runtime.config) if self._runtime.may_shard_weights else None, initialises)

    def read_optimizer(
        self, optimizer: Optimizer, state_dict: dict[str, Any], together: bool = True
    ) -> Callable[[], None]:
        """Do the reading, which may fail on one rank alone. The optimizer changes only when the result is called."""
        if together and (engine := self._runtime.engine) is not None and engine.shards(optimizer):
            return engine.partition.sharded[optimizer].state.prepare_to_load(state_dict)
        return partial(optimizer.load_state_dict, tree_map_only(Tensor, copy_of, state_dict))
