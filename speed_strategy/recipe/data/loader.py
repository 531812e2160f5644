"""The batches of each step, and how far a run has come through them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from speed_strategy.data.feed import Feed
from speed_strategy.data.progress import Progress
from speed_strategy.data.schedule import Schedule
from speed_strategy.ranks import gather_objects
from speed_strategy.recipe.config.hardware import group_size
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import build_options, in_section
from speed_strategy.recipe.data.batches import (
    Batch,
    BatchLayout,
    TrainingBatches,
    ValidationBatches,
    collate,
    restarted,
)
from speed_strategy.recipe.data.fingerprint import DATA_KEY, DataRecord
from speed_strategy.recipe.data.objectives import build_objective
from speed_strategy.recipe.data.objectives.pruned import PrunedNextToken
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.errors import RecipeError

_FEW_STEPS = 30


@dataclass(frozen=True)
class Interval:
    """One rank's micro-batches from one validation to the next, which is an epoch to a trainer. They are read once."""

    count: int
    batches: Iterator[Batch]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        return self.batches


class TrainingData:
    """Drives the `Feed` that the data callbacks and algorithms drive in a script.

    Those would make a recipe's batches depend on the backend, since Composer loads a whole step as one batch. No
    step is loaded ahead, so the counts and `lr_scale` are those of the step in hand.
    """

    def __init__(
        self,
        recipe: Recipe,
        sequences: Sequences,
        analysis: Path,
        layout: BatchLayout | None = None,
        reference: nn.Module | None = None,
    ) -> None:
        """`sequences` are as the layout has arranged them, and `reference` is the objective's."""
        self._recipe, self._rows, self._template = recipe, sequences.train, sequences.template
        self.record, self.layout, self._held_out = sequences.record(), layout or BatchLayout(), sequences.validation
        self.is_chats = self._rows.corpus.targets is not None
        self.objective = build_objective(recipe, self.layout.traits, reference)
        # So many ranks take each batch.
        self._copies = group_size(recipe)
        self.step_batches: list[Batch] = []
        self.notes = [f"Batching examples by length: {self.layout.by_length}"] if self.layout.by_length else []
        sections = dict(recipe.techniques())
        if self.is_chats and recipe.sequence_length_warmup.get("mode") == "reshape":
            sections["sequence_length_warmup"] = recipe.sequence_length_warmup | {"mode": "truncate"}
            self.notes.append("The length warm-up truncates chats, since reshaping would part answers from prompts")
        techniques = {name: build_options(name, section, analysis, recipe.seed) for name, section in sections.items()}
        if self.layout.by_length:
            techniques["token_budget"] = self.layout.budget(recipe, self._rows)
        self._techniques, self._pruned = list(techniques.values()), None
        if pruning := techniques.get("loss_pruning"):
            pruning.epochs = recipe.trainer.max_epochs
            self.objective = self._pruned = PrunedNextToken(self.layout.traits, pruning)
        self._position = Progress()
        self._sequences_seen = self.tokens_seen = self._own_tokens = 0
        # So that an empty pool or too small a budget is found before any rank starts.
        with in_section(" or ".join(name for name in ("curriculum", "token_budget") if getattr(recipe, name))):
            self._feed, self._place = self._new_feed(0, 1), (0, 1)
        self._sizes, self._done = (1, 1), 0

    def start(self, ranks: int, step: int, epochs: float | None, record: DataRecord | None = None) -> None:
        """Place the run after these `epochs`, or else after those that its steps come to, and count its steps.

        `record` is that of the checkpoint that they are from.
        """
        options, sequences = self._recipe.trainer, self._recipe.data.batch_size
        per_step = options.accumulate_grad_batches * (ranks // self._copies)
        if self._feed.chooses_samples:
            self._sizes = size, step_size = self._attach(self._feed, per_step), 1
        else:
            self._sizes = size, step_size = len(self._rows), sequences * per_step
        self._done = step * step_size if epochs is None else round(epochs * size)
        if epochs is not None and epochs % 1:
            self._done = min(self._done, math.ceil(epochs) * size - 1)
        if record is not None and self._has_other_rows(record) and self._done % size:
            self.notes.append(
                "The checkpoint's examples were selected or packed in another way. The run goes on at the same point "
                "of its epoch, so in that one epoch some examples come twice and some not at all."
            )
        options.count_steps(step, self.epochs, size, step_size)
        examples = len(self._rows.starts)
        if options.max_epochs and options.last_step < _FEW_STEPS and self._rows.width and examples > 2 * size:
            self.notes.append(
                f"That is few steps, since packing puts {examples:,} examples into {size:,} of the sequences. "
                "data.packing=false gives more and smaller ones."
            )

    def _has_other_rows(self, record: DataRecord) -> bool:
        return record["rows"] != self.record["rows"] if "rows" in record else not self.record["in_order"]

    @property
    def epochs(self) -> float:
        """The passes over the data so far. Under a curriculum, a pass is as many steps as it would be without."""
        return self._done / self._sizes[0]

    def _new_feed(self, replica: int, replicas: int) -> Feed:
        feed = Feed(self._techniques, self._position, replica, replicas, replicas)
        if feed.chooses_samples:
            self._attach(feed, self._recipe.trainer.accumulate_grad_batches)
        return feed

    def _attach(self, feed: Feed, accumulation: int) -> int:
        """Returns the steps in an epoch."""
        pad = partial(collate, width=self._rows.width)
        loader = DataLoader(self._rows, self._recipe.data.batch_size, collate_fn=pad)  # type: ignore[arg-type, var-annotated]
        return cast(int, feed.attach(loader, accumulation)) // accumulation

    def _among_groups(self, rank: int, world_size: int) -> tuple[int, int]:
        return rank // self._copies, world_size // self._copies

    def validation(self, rank: int, world_size: int) -> ValidationBatches:
        size = self.layout.validation_batch_size(self._recipe, self._held_out)
        length, (rank, world_size) = self.layout.row_length(self._recipe), self._among_groups(rank, world_size)
        return ValidationBatches(
            rows=self._held_out, batch_size=size, rank=rank, world_size=world_size, row_length=length
        )

    def interval(self, step: int, rank: int, world_size: int) -> Interval:
        """The last step is always validated. After a resume, the first interval is the rest of the interrupted one."""
        if self._place != (rank, world_size):
            # Hosts that share no output_dir each make an analysis, and may round a loss differently.
            if self._recipe.select and len(set(gather_objects(world_size, self.record["rows"]))) > 1:
                raise RecipeError("The ranks have selected different examples. Give all hosts one output_dir.")
            self._feed, self._place = self._new_feed(*self._among_groups(rank, world_size)), (rank, world_size)
        options, self.objective.share = self._recipe.trainer, (rank % self._copies, self._copies)
        if self._pruned:
            self._pruned.pruning.ranks, self._pruned.pruning.last_step = world_size, options.last_step
        count = (options.next_validation(step) - step) * options.accumulate_grad_batches
        return Interval(count, self._batches(step, count))

    def _batches(self, step: int, count: int) -> Iterator[Batch]:
        recipe, feed, (rank, world_size) = self._recipe, self._feed, self._among_groups(*self._place)
        accumulation, batch_size = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        by_epochs, (size, step_size) = recipe.trainer.max_epochs is not None, self._sizes
        self._position.step = step
        shuffled = TrainingBatches(
            rows=self._rows,
            seed=recipe.seed,
            start=self._done if by_epochs else self._sequences_seen,
            count=count,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            per_step=accumulation if by_epochs else None,
            row_length=self.layout.row_length(recipe),
        )
        source = feed.batches(count, accumulation) if feed.chooses_samples else iter(shuffled)
        for _ in range(count // accumulation):
            prepared = (restarted(feed.prepare(next(source))[0]) for _ in range(accumulation))
            self.step_batches = self._pruned.with_places(prepared, feed) if self._pruned else list(prepared)
            self._done += min(step_size, size - self._done % size) if by_epochs else step_size
            self._sequences_seen += accumulation * batch_size * world_size
            if by_epochs and not feed.chooses_samples:
                self._sequences_seen = self._done
            feed.finish_step()
            yield from self.step_batches

    def begin_step(self, micro_batches: Sequence[Batch], device: torch.device) -> None:
        """All ranks must call this, with `step_batches` or what the trainer's algorithms have made of them."""
        self._own_tokens += sum(int(batch["attention_mask"].sum()) for batch in micro_batches)
        # Ranks learn equal numbers of tokens only from full batches of text that runs on.
        alike = self._rows.runs_on and self._recipe.trainer.max_epochs is None and not self._pruned
        self.objective.begin_step(micro_batches, device, 1 if alike else self._place[1])

    @property
    def lr_scale(self) -> float:
        return self._feed.lr_scale()

    def settle_tokens(self, device: torch.device) -> int:
        """Add the tokens since the last call to `tokens_seen`, and return them. All ranks must call this."""
        tokens, self._own_tokens = torch.tensor(self._own_tokens, device=device), 0
        if self._place[1] > 1:
            torch.distributed.all_reduce(tokens)
        self.tokens_seen += (count := int(tokens) // self._copies)
        return count

    def take_metrics(self, device: torch.device) -> dict[str, float]:
        """For the steps since the last call. All ranks must call this."""
        return {"epoch": self.epochs} | self.objective.take_metrics(device, self._place[1])

    def describe_steps(self, ranks: int) -> str:
        """How much a step takes, for the start of a run."""
        data, options, budget = self._recipe.data, self._recipe.trainer, self._feed.budget
        ranks //= self._copies
        count, longest = options.accumulate_grad_batches * ranks * data.batch_size, data.sequence_length
        if budget:
            size = f"up to {options.accumulate_grad_batches * ranks * budget.max_tokens:,} tokens"
        elif self._rows.pairs:
            size = f"{count} pair{'s' * (count > 1)}"
        else:
            size = f"{count} sequence{'s' * (count > 1)} of {'' if data.packing else 'up to '}{longest}"
        if options.max_epochs is None:
            return f"{size} a step, {options.last_step * self._sizes[1] / self._sizes[0]:,.2f} passes in all"
        steps, epochs = options.last_step, options.max_epochs
        return f"{size} a step, {steps:,} step{'s' * (steps > 1)} for {epochs} epoch{'s' * (epochs > 1)}"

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
        """All ranks must call this."""
        return {
            **(self._pruned.checkpoint_entries() if self._pruned else {}),
            "sequences_seen": self._sequences_seen,
            "tokens_seen": self.tokens_seen,
            "data_position": self._position.state_dict(),
            "chat_template": self._template,
            DATA_KEY: self.record,
        }

    def resume(self, checkpoint: dict[str, Any]) -> None:
        has_other_rows = self._has_other_rows(checkpoint[DATA_KEY])
        is_moved = has_other_rows and not self._feed.chooses_samples
        self._sequences_seen = self._done if is_moved else checkpoint["sequences_seen"]
        self.tokens_seen = checkpoint["tokens_seen"]
        self._position.load_state_dict(checkpoint["data_position"])
        if self._pruned and not has_other_rows:
            self._pruned.resume(checkpoint)
