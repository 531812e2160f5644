"""The batches of each step, and how far a run has come through them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from speed_strategy.data.feed import Feed
from speed_strategy.data.progress import Progress
from speed_strategy.data.schedule import Schedule
from speed_strategy.recipe.batching import Batch, TrainingBatches, collate
from speed_strategy.recipe.data_record import DATA_KEY
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sequences import Sequences
from speed_strategy.recipe.techniques import build_options, in_section


@dataclass(frozen=True)
class Epoch:
    """One rank's micro-batches from one validation to the next. They can be read once."""

    count: int
    batches: Iterator[Batch]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        return self.batches


class TrainingData:
    """Drives the `Feed` that the data callbacks and algorithms drive in a script.

    Those would make a recipe's batches depend on the backend, since Composer loads a whole step as one batch. Nothing
    is loaded ahead, so the counts and `lr_scale` are those of the step in hand.
    """

    def __init__(self, recipe: Recipe, sequences: Sequences, analysis: Path) -> None:
        self._recipe, self._rows, self._template = recipe, sequences.train, sequences.template
        self.record = sequences.record()
        self._techniques = [
            build_options(name, section, analysis, recipe.seed) for name, section in recipe.techniques().items()
        ]
        self._position = Progress()
        self._sequences_seen = self.tokens_seen = self._own_tokens = 0
        # So that an empty pool or too small a budget is found before any rank starts.
        with in_section(" or ".join(name for name in ("curriculum", "token_budget") if getattr(recipe, name))):
            self._feed, self._place = self._new_feed(0, 1), (0, 1)

    def _new_feed(self, rank: int, world_size: int) -> Feed:
        feed = Feed(self._techniques, self._position, rank, world_size, world_size)
        if feed.chooses_samples:
            pad = partial(collate, width=self._rows.width)
            loader = DataLoader(self._rows, self._recipe.data.batch_size, collate_fn=pad)  # type: ignore[arg-type, var-annotated]
            feed.attach(loader, self._recipe.trainer.accumulate_grad_batches)
        return feed

    def epoch(self, step: int, rank: int, world_size: int) -> Epoch:
        """An epoch here is the steps from one validation to the next, not a pass over the data.

        So the last step is always validated. After a resume, the first epoch is the rest of the interrupted one.
        """
        if self._place != (rank, world_size):
            self._feed, self._place = self._new_feed(rank, world_size), (rank, world_size)
        options = self._recipe.trainer
        steps = min(options.validate_every_n_steps - step % options.validate_every_n_steps, options.max_steps - step)
        count = steps * options.accumulate_grad_batches
        return Epoch(count, self._batches(step, count))

    def _batches(self, step: int, count: int) -> Iterator[Batch]:
        recipe, feed, (rank, world_size) = self._recipe, self._feed, self._place
        accumulation, batch_size = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        self._position.step = step
        shuffled = TrainingBatches(
            rows=self._rows,
            seed=recipe.seed,
            start=self._sequences_seen,
            count=count,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
        )
        for number, whole in enumerate(feed.batches(count, accumulation) if feed.chooses_samples else shuffled, 1):
            batch, (_, tokens) = feed.prepare(whole)
            # A causal model can't see padding on the right anyway, and a mask would rule out its fastest attention.
            if recipe.data.packing or not recipe.token_dropping:
                del batch["attention_mask"]
            self._own_tokens += tokens
            self._sequences_seen += batch_size * world_size
            if number % accumulation == 0:
                feed.finish_step()
            yield batch

    @property
    def lr_scale(self) -> float:
        return self._feed.lr_scale()

    def settle_tokens(self, device: torch.device) -> int:
        """Add the tokens since the last call to `tokens_seen`, and return them. All ranks must call this."""
        tokens, self._own_tokens = torch.tensor(self._own_tokens, device=device), 0
        if self._place[1] > 1:
            torch.distributed.all_reduce(tokens)
        self.tokens_seen += int(tokens)
        return int(tokens)

    def describe(self, step: int) -> list[str]:
        """What the schedules say at `step`."""
        feed, longest, parts = self._feed, self._recipe.data.sequence_length, []
        if feed.curriculum:
            for name, value in feed.curriculum.difficulties(step).items():
                parts.append(f"{name} {value:g}{'%' if name in feed.curriculum.by_percentile else ''}")
        if feed.warmup:
            parts.append(f"length {min(feed.warmup.length(step), longest)}")
        if dropping := self._recipe.token_dropping:
            parts.append(f"kept {min(int(Schedule.of(dropping['schedule'])(step)), longest)}")
        return parts

    def checkpoint_entries(self) -> dict[str, Any]:
        return {
            "sequences_seen": self._sequences_seen,
            "tokens_seen": self.tokens_seen,
            "data_position": self._position.state_dict(),
            "chat_template": self._template,
            DATA_KEY: self.record,
        }

    def resume(self, checkpoint: dict[str, Any]) -> None:
        self._sequences_seen = checkpoint["sequences_seen"]
        if "data_position" in checkpoint:
            self.tokens_seen = checkpoint["tokens_seen"]
            self._position.load_state_dict(checkpoint["data_position"])
        else:
            self.tokens_seen = self._sequences_seen * checkpoint["recipe"]["data"]["sequence_length"]
