"""`TokenDropping` for Lightning."""

from typing import Any

from speed_strategy.data.token_dropping import TokenDroppingOptions, require_whole_sequences

from ._compat import pl
from .queries import group_size, steps_done


class TokenDropping(TokenDroppingOptions, pl.Callback):
    """In training, shows the middle blocks of a transformer only some of each sequence's tokens."""

    _steps_done = 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # A second fit goes on where the first stopped; a new trainer starts anew. A checkpoint is loaded later.
        if stage == "fit" and not trainer.global_step:
            self._dropper.resume(0)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        require_whole_sequences(group_size(trainer))
        ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        copies = trainer.world_size // ranks["num_replicas"]
        self._dropper.attach(
            pl_module, trainer.strategy.root_device, ranks["rank"], copies, alone=trainer.world_size == 1
        )

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._steps_done = steps_done(trainer)
        self._dropper.begin_micro_batch(self._steps_done + 1)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if steps_done(trainer) == self._steps_done:
            return
        for name, count in self._dropper.end_step().items():
            # As float32, counts would stop being exact at 17 million. Apple's GPUs have no float64.
            pl_module.log(name, (count.cpu() if count.is_mps else count).double(), batch_size=1)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._dropper.pause()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._dropper.pause()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._dropper.detach()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._dropper.detach()
