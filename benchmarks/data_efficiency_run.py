"""The data and one training run of data_efficiency.py."""

import gzip
import json
import logging
import math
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

from speed_strategy.data import DataAnalyzer
from speed_strategy.lightning import Curriculum, SequenceLengthWarmup, TokenBudget, TokenDropping

LENGTH = 512
VOCABULARY = 1024
END, IGNORED = 0, -100
VALIDATION_TOKENS = 48 * 1024
PARTS, VALIDATIONS = 60, 5


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The last four fields are the keywords of the callbacks."""

    data: str = "packed"
    steps: int
    batch_size: int
    lr: float
    curriculum: dict[str, Any] = field(default_factory=dict)
    warmup: dict[str, Any] = field(default_factory=dict)
    budget: dict[str, Any] = field(default_factory=dict)
    dropping: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Data:
    train: Any
    validation: list[torch.Tensor]
    analysis: Path
    analysis_seconds: float


def prepare(corpus: Path, folder: Path) -> dict[str, Data]:
    """The corpus as full sequences and as paragraphs. Every tenth document is held out, from the tokenizer too."""
    with gzip.open(corpus, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    parts = [text for number, text in enumerate(texts) if number % 10], texts[::10]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0], VOCABULARY, show_progress=False, special_tokens=["<end>"])

    def encode(texts: list[str]) -> list[torch.Tensor]:
        return [torch.tensor([*encoding.ids, END]) for encoding in tokenizer.encode_batch(texts)]

    def packed(texts: list[str]) -> torch.Tensor:
        return torch.cat(encode(texts)).unfold(0, LENGTH, LENGTH)

    def paragraphs(texts: list[str]) -> list[torch.Tensor]:
        return [row[:LENGTH] for row in encode([part for text in texts for part in text.split("\n\n") if part.strip()])]

    result = {}
    for cut in packed, paragraphs:
        train, held_out = map(cut, parts)
        stride = max(sum(map(len, held_out)) // VALIDATION_TOKENS, 1)
        rows = sorted(held_out[::stride], key=len)
        validation = [_pad(rows[start : start + 16]) for start in range(0, len(rows), 16)]
        start, path = time.perf_counter(), folder / cut.__name__
        DataAnalyzer(train, metric_names=["seqlen", "vocab_rarity"], save_path=path, progress=False).run_map_reduce()
        result[cut.__name__] = Data(train, validation, path, time.perf_counter() - start)
    return result


def _pad(rows: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=IGNORED)


class Task(LightningModule):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting, self.tokens = setting, 0
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.tokens += int((batch != IGNORED).sum())
        # Padding comes last, where a causal model's other positions can't see it, so it needs no mask.
        return self.model(batch.clamp(min=0), labels=batch).loss

    def configure_optimizers(self) -> dict[str, Any]:
        matrices = [param for param in self.parameters() if param.ndim > 1]
        vectors = [param for param in self.parameters() if param.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, self.setting.lr, betas=(0.9, 0.95))
        steps = self.setting.steps

        def rate(step: int) -> float:
            return min((step + 1) / math.ceil(0.05 * steps), 1, (steps - step) / (0.5 * steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Curve(Callback):
    """Calls `give_way` between equal parts of the run, and validates after some of them. Neither is timed."""

    def __init__(self, batches: list[torch.Tensor], give_way: Callable[[], None]) -> None:
        self._batches, self._give_way = batches, give_way
        self._parts_done = 0
        self._spent = {"seconds": 0.0, "cpu_seconds": 0.0}
        self.points: list[dict[str, float]] = []

    @staticmethod
    def _clocks() -> dict[str, float]:
        return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        # Lightning would put SIGTERM off until the next batch, which a run that is waiting for its turn never reaches.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._start = self._clocks()

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        self._spent = {name: self._spent[name] + now - self._start[name] for name, now in self._clocks().items()}
        while self._parts_done < trainer.global_step * PARTS // trainer.max_steps:
            self._parts_done += 1
            if self._parts_done % (PARTS // VALIDATIONS) == 0:
                self.points.append({"tokens": task.tokens, "loss": self._loss(task.model), **self._spent})
            self._give_way()
        self._start = self._clocks()

    @torch.no_grad()
    def _loss(self, model: torch.nn.Module) -> float:
        model.eval()
        total = count = 0.0
        for batch in self._batches:
            logits, labels = model(batch.clamp(min=0)).logits[:, :-1], batch[:, 1:]
            total += F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").item()
            count += int((labels != IGNORED).sum())
        model.train()
        return total / count


def train(
    setting: Setting, data: Data, seed: int, give_way: Callable[[], None] = lambda: None
) -> list[dict[str, float]]:
    """One run on one thread. Returns the tokens, the validation loss and the training time at each validation."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task, curve = Task(setting), Curve(data.validation, give_way)
    callbacks: list[Callback] = []
    if setting.curriculum:
        callbacks.append(Curriculum(data.analysis, **setting.curriculum, seed=seed))
    if setting.warmup:
        callbacks.append(SequenceLengthWarmup(**setting.warmup))
    if setting.budget:
        callbacks.append(TokenBudget(data.analysis, **setting.budget, seed=seed))
    if setting.dropping:
        callbacks.append(TokenDropping(**setting.dropping, seed=seed))
    sampler = RandomSampler(data.train, generator=torch.Generator().manual_seed(seed))
    trainer = Trainer(
        strategy="speed",
        accelerator="cpu",
        devices=1,
        max_steps=setting.steps,
        gradient_clip_val=1.0,
        callbacks=[*callbacks, curve],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(task, DataLoader(data.train, setting.batch_size, sampler=sampler, collate_fn=_pad))
    return curve.points
