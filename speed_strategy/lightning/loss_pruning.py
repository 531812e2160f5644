"""`LossPruning` for Lightning."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from speed_strategy.data.pruning.options import LossPruningOptions, require_whole_samples
from speed_strategy.data.pruning.weighting import WeightedBatch
from speed_strategy.overrides import overriding

from ._compat import pl
from .data_callbacks import DataCallback
from .queries import runtime_of


class LossPruning(LossPruningOptions, DataCallback):
    """Leaves out some of the samples that are already learnt, and weights the rest."""

    _trainer: Any = None
    _batch: WeightedBatch | None = None
    _undo: ExitStack | None = None
    _ran_backward = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None, "_batch": None, "_undo": None}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.table.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.load_losses(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if not trainer.global_step:
            self.forget()
        self._release()
        self._trainer, self._undo, strategy = trainer, ExitStack(), trainer.strategy
        # No hook can replace the loss.
        self._undo.enter_context(overriding(strategy, training_step=partial(self._run_step, strategy.training_step)))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        require_whole_samples(self.feed)

    def _run_step(self, strategys_step: Any, *args: Any, **kwargs: Any) -> Any:
        """The module's method is wrapped only now, since Lightning has read its signature, and within DDP's forward."""
        module = self._trainer.lightning_module
        with overriding(module, training_step=partial(self._weighted_step, module.training_step)):
            return strategys_step(*args, **kwargs)

    def _weighted_step(self, step: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._batch = weighted = self._weighted_batch(self.feed, is_cut=False)
        self._ran_backward = False
        with weighted.in_hand():
            output = step(batch, *args, **kwargs)
        if not self._trainer.lightning_module.automatic_optimization:
            if self._ran_backward:
                weighted.end_micro_batch()
        elif isinstance(output, Mapping) and "loss" in output:
            return {**output, "loss": weighted.weigh(output["loss"], batch)}
        elif output is not None:
            return weighted.weigh(output, batch)
        self._batch = None
        return output

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._ran_backward = True
        if self._batch and pl_module.automatic_optimization:
            weighted, self._batch = self._batch, None
            weighted.end_micro_batch()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """All ranks come here, unless one has failed, whereas any rank may call `state_dict`."""
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        runtime = runtime_of(trainer)
        is_alone = trainer.interrupted if runtime is None else runtime.is_on_its_own
        if self._trainer is not None:
            self.table.merge(1 if is_alone else trainer.world_size)
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self.table.merge(trainer.world_size)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._release()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._release()
        self._trainer = None

    def _release(self) -> None:
        if self._undo:
            self._undo.close()
        self._undo = self._batch = None

    def _world_size(self) -> int:
        return self._trainer.world_size

    def _max_epochs(self) -> int | None:
        return self._trainer.max_epochs

    def _share_done(self, steps: int) -> float:
        trainer = self._trainer
        # Under manual optimization `steps` are batches, but `max_steps` counts each optimizer's updates.
        of_updates = trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0.0
        return max(steps / trainer.estimated_stepping_batches, of_updates)
