"""The data and one training run of data_efficiency.py."""

import bisect
import gzip
import json
import logging
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from tokenizers import ByteLevelBPETokenizer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler
from transformers import LlamaConfig, LlamaForCausalLM

from speed_strategy import lightning as techniques
from speed_strategy.data import DataAnalyzer

LENGTH = 512
VOCABULARY = 1024
END, IGNORED = 0, -100
VALIDATION_TOKENS = 48 * 1024
PARTS = 60

Batch = dict[str, torch.Tensor]
Point = dict[str, float]
# Values, and the share of the run at which each but the last ends.
Stages = tuple[list[int], list[float]]


@dataclass(frozen=True)
class Setting:
    """A run ends when it has spent its `limit` of `unit`, which is "seconds" or "tokens".

    `batch` counts samples, or tokens if `batching` is "budget" or "packing". `select` has the keywords of Select.
    """

    data: str
    limit: float
    batch: int
    lr: float
    batching: str | None = None
    select: dict[str, dict[str, Any]] = field(default_factory=dict)
    curriculum: Stages | None = None
    warmup: Stages | None = None
    dropping: Stages | None = None
    unit: str = "seconds"

    @property
    def metrics(self) -> tuple[str, ...]:
        names = {name for bounds in self.select.values() for name in bounds}
        return tuple(sorted(names.union(["seqlen"] * bool(self.batching), ["vocab_rarity"] * bool(self.curriculum))))


class Data:
    def __init__(self, train: Any, validation: list[Batch], folder: Path) -> None:
        self.train, self.validation, self._folder = train, validation, folder
        self._analyses: dict[tuple[str, ...], tuple[Path, float]] = {(): (folder, 0.0)}

    def analysis(self, metrics: tuple[str, ...]) -> tuple[Path, float]:
        """Its folder, and the time that it took."""
        if metrics not in self._analyses:
            start, path = time.process_time(), self._folder / "+".join(metrics)
            DataAnalyzer(self.train, metric_names=list(metrics), save_path=path, progress=False).run_map_reduce()
            self._analyses[metrics] = path, time.process_time() - start
        return self._analyses[metrics]


def prepare(corpus: Path, folder: Path) -> dict[str, Data]:
    """The corpus, cut in three ways. Every tenth document is held out, from the tokenizer too."""
    with gzip.open(corpus, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    parts = [text for number, text in enumerate(texts) if number % 10], texts[::10]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0], VOCABULARY, show_progress=False, special_tokens=["<end>"])

    def encode(texts: list[str]) -> list[torch.Tensor]:
        return [torch.tensor([*encoding.ids, END]) for encoding in tokenizer.encode_batch(texts)]

    def paragraphs(texts: list[str]) -> list[torch.Tensor]:
        return [row[:LENGTH] for row in encode([part for text in texts for part in text.split("\n\n") if part.strip()])]

    def validation(held_out: Any) -> list[Batch]:
        rows = sorted(held_out[:: max(sum(map(len, held_out)) // VALIDATION_TOKENS, 1)], key=len)
        return [_pad(rows[start : start + 16]) for start in range(0, len(rows), 16)]

    documents = [encode(part) for part in parts]
    packed, held_out = (torch.cat(part).unfold(0, LENGTH, LENGTH) for part in documents)
    pieces = [piece for document in documents[0] for piece in document.split(LENGTH)]
    return {
        "packed": Data(packed, validation(held_out), folder / "packed"),
        "documents": Data(pieces, validation(held_out), folder / "documents"),
        "paragraphs": Data(paragraphs(parts[0]), validation(paragraphs(parts[1])), folder / "paragraphs"),
    }


def _pad(rows: list[torch.Tensor]) -> Batch:
    # Padding comes last, where a causal model's other positions can't see it. A mask would only slow the baseline.
    labels = pad_sequence(list(rows), batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


class Clock(Callback):
    """Counts the run's CPU time and tokens, ends it at its limit, and is what all schedules go by.

    It calls `give_way` between equal parts of the run, and validates after some of them. Neither is timed.
    """

    def __init__(self, setting: Setting, seconds: float, validations: int, give_way: Callable[[], None]) -> None:
        self._setting, self._validations, self._give_way = setting, validations, give_way
        self._spent = {"seconds": seconds, "steps": 0, "tokens": 0, "positions": 0}
        self._parts_done, self._since = 0, time.process_time()
        self.share = 0.0
        self.points: list[Point] = []

    def schedule(self, stages: Stages) -> Callable[[int], int]:
        return lambda step: stages[0][bisect.bisect(stages[1], self.share)]

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        spent, unit = self._spent, self._setting.unit
        spent["seconds"] += time.process_time() - self._since
        real = task.labels != IGNORED
        # In a packed row, a sample's first token has no label.
        real[:, :-1] |= real[:, 1:].clone()
        for name, count in {"steps": 1, "tokens": int(real.sum()), "positions": real.numel()}.items():
            spent[name] += count
        if spent["steps"] == 1:
            # The analysis and the start-up are paid for, but the schedules begin after them.
            self._first = spent[unit]
            # Lightning would put SIGTERM off until the next batch, which a run that waits for its turn never reaches.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.share = min((spent[unit] - self._first) / max(self._setting.limit - self._first, 1e-9), 1)
        while self._parts_done < int(self.share * PARTS):
            self._parts_done += 1
            if self._parts_done * self._validations // PARTS > len(self.points):
                self.points.append(spent | {"loss": task.validation_loss()})
            self._give_way()
        trainer.should_stop = self.share == 1
        self._since = time.process_time()


class Task(LightningModule):
    def __init__(self, lr: float, clock: Clock, validation: list[Batch]) -> None:
        super().__init__()
        self.lr, self.clock, self.validation = lr, clock, validation
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))

    def training_step(self, batch: Batch) -> torch.Tensor:
        self.labels = batch["labels"]
        return self.model(**batch).loss

    def configure_optimizers(self) -> dict[str, Any]:
        matrices = [param for param in self.parameters() if param.ndim > 1]
        vectors = [param for param in self.parameters() if param.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, self.lr, betas=(0.9, 0.95))

        def rate(step: int) -> float:
            return min(self.clock.share / 0.05, 1, (1 - self.clock.share) / 0.5)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def validation_loss(self) -> float:
        self.model.eval()
        total = count = 0.0
        for batch in self.validation:
            logits, labels = self.model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
            total += F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").item()
            count += int((labels != IGNORED).sum())
        self.model.train()
        return total / count


def _callbacks(setting: Setting, analysis: Path, clock: Clock, seed: int) -> list[Callback]:
    callbacks: list[Callback] = []
    if setting.select:
        callbacks.append(techniques.Select(analysis, **setting.select, seed=seed))
    if setting.curriculum:
        admitted = {"vocab_rarity": clock.schedule(setting.curriculum)}
        callbacks.append(techniques.Curriculum(analysis, by_percentile=admitted, seed=seed))
    if setting.batching == "budget":
        callbacks.append(techniques.TokenBudget(analysis, max_tokens=setting.batch, seed=seed))
    if setting.batching == "packing":
        callbacks.append(techniques.Packing(analysis, row_length=LENGTH, seed=seed))
    if setting.warmup:
        callbacks.append(techniques.SequenceLengthWarmup(clock.schedule(setting.warmup)))
    if setting.dropping:
        callbacks.append(techniques.TokenDropping(clock.schedule(setting.dropping), seed=seed))
    return callbacks


def train(
    setting: Setting, data: Data, seed: int, validations: int, give_way: Callable[[], None] = lambda: None
) -> list[Point]:
    """One run on one thread. Returns what it has spent, and the loss, at each validation."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    analysis, analysis_seconds = data.analysis(setting.metrics)
    clock = Clock(setting, analysis_seconds, validations, give_way)
    task = Task(setting.lr, clock, data.validation)
    sampler = RandomSampler(data.train, generator=torch.Generator().manual_seed(seed))
    rows = setting.batch // LENGTH if setting.batching else setting.batch
    trainer = Trainer(
        strategy="speed",
        accelerator="cpu",
        devices=1,
        max_epochs=-1,
        gradient_clip_val=1.0,
        callbacks=[*_callbacks(setting, analysis, clock, seed), clock],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, DataLoader(data.train, rows, sampler=sampler, collate_fn=_pad))
    return clock.points
