"""When a run reports, validates and saves, and its reports: plain lines, and rows of metrics."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from speed_strategy.monitor import Reading
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.config.trainer import TrainerSection
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.objectives import LOSS
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.run.best import loss_among
from speed_strategy.recipe.run.folder import RunFolder
from speed_strategy.recipe.run.resume import BEST_CHECKPOINT, BEST_KEY, CHECKPOINT, EPOCHS_KEY, STOPPED_KEY, Start
from speed_strategy.recipe.text import say

_LINES_PER_RUN = 15
_MOST_STEPS_PER_LINE = 20
_OUR_COLUMNS = ("loss", "lr", "tokens_per_second")
_FORMS = {"loss": "6.3f", "reward_accuracy": ".1%", "grad_norm": ".2f", "lr": ".2e", "epoch": ".2f"}


class RunProgress:
    """Only the first rank has the `folder`. The user's own module has no `data`."""

    def __init__(self, options: TrainerSection, start: Start, folder: RunFolder | None, data: TrainingData | None):
        self.resumes_from = None if start.saved is None else start.saved.path
        self.validation: dict[str, float] = {}
        self.best, self.validates_first = start.best, start.is_new and data is not None
        self.loss_before: float | None = None
        self._path, self._world_size = Path(), 1
        self._options, self._first_step, self._folder, self._data = options, start.step, folder, data
        self._tokens, self._seconds, self._diverged = 0, 0.0, False
        self._also_saved: int | None = None

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def save_also(self, step: int) -> None:
        """All ranks must call this, before the step is reported."""
        self._also_saved = step

    # Apart from that one step, these follow from the step alone, so that a resumed run has an unbroken one's rows.

    def validates(self, step: int) -> bool:
        return self._options.validates(step)

    def saves(self, step: int) -> bool:
        interval = self._options.checkpoint_every_n_steps
        return self.validates(step) or step == self._also_saved or (interval is not None and step % interval == 0)

    def reports(self, step: int) -> bool:
        usual = min(max(self._options.last_step // _LINES_PER_RUN, 1), _MOST_STEPS_PER_LINE)
        return step == 1 or step % (self._options.log_every_n_steps or usual) == 0 or self.saves(step)

    def begin_own_module(self, place: tuple[int, int], batches: float, per_step: int, validates: bool) -> None:
        """`place` is the trainer's epoch and batch, and an epoch has `batches`."""
        if self._options.patience is not None and not validates:
            raise _no_loss()
        if self._options.max_epochs is not None:
            if not math.isfinite(batches):
                raise RecipeError("trainer.max_epochs needs a train_dataloader with a length. Set trainer.max_steps.")
            self._options.count_steps(self._first_step, place[0] + min(place[1] / batches, 1), int(batches), per_step)

    @property
    def is_out_of_patience(self) -> bool:
        return self.best.waited >= (self._options.patience or math.inf)

    def is_early(self, step: int) -> bool:
        return step < self._options.last_step

    def meet(self, world_size: int) -> Path:
        """The last checkpoint's path. All ranks must call this, before any of them loads a checkpoint."""
        found = gather_objects(world_size, (self._folder and self._folder.path, self._first_step))
        for rank, (_, step) in enumerate(found):
            if step != found[0][1]:
                raise RecipeError(
                    f"Rank 0 would start from step {found[0][1]}, and rank {rank} from step {step}. "
                    "To resume on several machines, set output_dir to a folder that they all share."
                )
        self._path, self._world_size = found[0][0] / CHECKPOINT, world_size
        return self._path

    def report_steps(
        self, reading: Reading, loss: float | None, lr: float | None, device: torch.device, own: Mapping[str, float]
    ) -> None:
        """All ranks must call this. `own` is what the backend and the user's module have logged."""
        step, data = reading.step, self._data
        known = {"loss": loss, "lr": lr}
        if data is not None:
            # The run's total has to come from the same count.
            reading = replace(reading, tokens=data.settle_tokens(device))
            known["tokens"] = data.tokens_seen
            own = {**own, **data.take_metrics(device)}
        self._tokens, self._seconds = self._tokens + reading.tokens, self._seconds + reading.elapsed
        self._diverged = loss is not None and not math.isfinite(loss)
        metrics = {name: value for name, value in known.items() if value is not None} | reading.metrics()
        metrics |= {name: own[name] for name in own if name not in metrics}
        parts = [f"{name.replace('_', ' ')} {metrics[name]:{form}}" for name, form in _FORMS.items() if name in metrics]
        parts += data.describe(step) if data else []
        left = timedelta(seconds=round((self._options.last_step - step) * reading.elapsed / reading.steps))
        parts += [f"{metrics.get('tokens_per_second', 0):9,.0f} tokens/s", f"{left} left"]
        self._report(step, "  ".join(parts), metrics)

    def report_epoch(self, step: int, own: Mapping[str, float]) -> None:
        """It prints no line, since an epoch may be only a few steps."""
        if self._folder is not None and own:
            self._folder.record(step, {f"{name}_epoch" if name in _OUR_COLUMNS else name: own[name] for name in own})

    def report_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """All ranks must call this."""
        self.validation = dict(metrics)
        if self._data is None:
            logged = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._report(step, logged or "validated", metrics)
        else:
            self._report(step, f"validation {'  '.join(' '.join(pair) for pair in in_words(metrics))}", metrics)
            if step == self._first_step:
                self.loss_before = metrics[LOSS]
            # Stopping here keeps the previous checkpoint from being replaced by a useless one.
            elif math.isnan(metrics[LOSS]):
                raise RecipeError(f"Training diverged by step {step}: the output is NaN. Lower optimizer.lr.")
        if step > self._first_step and self.validates(step):
            self._compare(step, metrics)

    def _compare(self, step: int, metrics: Mapping[str, float]) -> None:
        # The user's own module may log another figure on each rank.
        loss = gather_objects(self._world_size, metrics.get(loss_among(metrics) or ""))[0]
        if loss is not None:
            self.best = self.best.after(step, loss)
        elif self._options.patience is not None:
            raise _no_loss()
        if self.is_out_of_patience and self.is_early(step):
            self._report(step, f"stopping, since the validation loss has not fallen after step {self.best.step}", {})

    def paths(self, step: int) -> list[Path]:
        """Where this step is saved. The last checkpoint comes last, since it says which step is the best."""
        is_best = self._options.keep_best and step == self.best.step
        return [self._path.with_name(BEST_CHECKPOINT), self._path] if is_best else [self._path]

    def checkpoint_entries(self, step: int, own_epochs: float | None) -> dict[str, Any]:
        epochs = own_epochs if self._data is None else self._data.epochs
        ended = self.is_out_of_patience or (self._options.max_epochs is not None and not self.is_early(step))
        return {BEST_KEY: asdict(self.best), EPOCHS_KEY: epochs, **({STOPPED_KEY: True} if ended else {})}

    def prepare_to_save(self, step: int, model: torch.nn.Module) -> bool:
        """False if the checkpoint would replace a sound one with one that may be useless. All ranks must call this."""
        if self._folder is not None:
            self._folder.bring_up_to_date()
        # A language model that gets this far has passed its validation.
        sound = not self._diverged or (self._data is not None and self.validates(step))
        # The engine skips a step whose gradients aren't finite. DDP takes it, and the loss shows that a step late.
        if sound and (self._options.strategy != "ddp" or all(p.isfinite().all() for p in model.parameters())):
            return True
        if step == self._options.last_step:
            raise RecipeError(f"Training diverged by step {step}: the loss or a weight is not finite. Lower the lr.")
        self._report(step, "not saved, since the loss or a weight is not finite", {})
        return False

    def _report(self, step: int, text: str, metrics: Mapping[str, float]) -> None:
        if self._folder is not None:
            self._folder.record(step, metrics)
            last = self._options.last_step
            say(f"step {step:>{len(str(last))}}/{last}  {text}")


def _no_loss() -> RecipeError:
    return RecipeError("trainer.patience needs a validation loss. Validate, and log one under a name such as val_loss.")


def in_words(metrics: Mapping[str, float]) -> list[tuple[str, str]]:
    """The name and the value of each of a language model's validation metrics."""
    forms = {"accuracy": ".1%", "perplexity": ".2f"}
    names = {name: name.removeprefix("validation_").replace("_", " ") for name in metrics}
    return [(words, format(metrics[name], forms.get(words.split()[-1], ".4f"))) for name, words in names.items()]
