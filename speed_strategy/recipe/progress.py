"""Progress as plain lines, which read the same on a terminal and in a log file."""

import time
from datetime import timedelta
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from speed_strategy.recipe.task import CausalLanguageModel

_LINES_PER_RUN = 15
_MOST_STEPS_PER_LINE = 20


class Progress(Callback):
    """Prints loss and speed, averaged over ranks and over the steps since the line before.

    The clock runs in training steps only: validating and saving don't lower the speed.
    """

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []
        self._line_start = 0.0
        self._line_tokens = 0
        self._seconds = 0.0
        self._tokens = 0

    @property
    def tokens_per_second(self) -> float:
        return _rate(self._tokens, self._seconds)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._line_start = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: torch.Tensor, batch_idx: int
    ) -> None:
        # Lightning has divided the loss by the number of micro-batches.
        self._losses.append(outputs["loss"].detach().float() * trainer.accumulate_grad_batches)
        self._line_tokens += batch.numel() * trainer.world_size
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        interval = min(max(trainer.max_steps // _LINES_PER_RUN, 1), _MOST_STEPS_PER_LINE)
        if not self._tokens or trainer.global_step % interval == 0 or trainer.is_last_batch:
            self._print_line(trainer, pl_module, tokens_per_batch=batch.numel() * trainer.world_size)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        perplexity = cast(CausalLanguageModel, pl_module).validation_perplexity
        pl_module.print(f"{_step(trainer)}  validation perplexity {perplexity:.2f}", flush=True)

    def _print_line(self, trainer: Trainer, pl_module: LightningModule, tokens_per_batch: int) -> None:
        # Reading the loss waits for the GPU, so it comes before reading the clock.
        loss = float(trainer.strategy.reduce(torch.stack(self._losses).mean(), reduce_op="mean"))
        now = time.perf_counter()
        speed = _rate(self._line_tokens, now - self._line_start)
        self._seconds += now - self._line_start
        self._tokens += self._line_tokens
        self._losses, self._line_tokens, self._line_start = [], 0, now

        tokens_left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches * tokens_per_batch
        left = timedelta(seconds=round(tokens_left / speed))
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        pl_module.print(
            f"{_step(trainer)}  loss {loss:6.3f}  lr {lr:.2e}  {speed:9,.0f} tokens/s  {left} left", flush=True
        )


def _step(trainer: Trainer) -> str:
    return f"step {trainer.global_step:>{len(str(trainer.max_steps))}}/{trainer.max_steps}"


def _rate(tokens: int, seconds: float) -> float:
    # A coarse clock may not have moved.
    return tokens / max(seconds, 1e-9)
