"""`TokenDropping` for Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from speed_strategy.data.token_dropping import TokenDroppingOptions


class TokenDropping(TokenDroppingOptions, Callback):
    """In training, shows the middle blocks of a transformer only some of each sequence's tokens."""

    _steps_done = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        copies = trainer.world_size // ranks["num_replicas"]
        self._dropper.attach(pl_module, trainer.strategy.root_device, ranks["rank"], copies)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._steps_done = trainer.global_step
        self._dropper.begin_micro_batch(self._steps_done + 1)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._steps_done:
            pl_module.log_dict({name: value.float() for name, value in self._dropper.end_step().items()}, batch_size=1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._dropper.pause()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._dropper.pause()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._dropper.detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._dropper.detach()
