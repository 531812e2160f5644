"""Causal language modelling as a ComposerModel, and the callback that takes it through the recipe's steps.

MERGED: The recipe's `algorithms` list, as Composer's objects.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from composer import algorithms as shipped
from composer.core import Algorithm, Callback, DataSpec, State
from composer.loggers import Logger
from composer.models import HuggingFaceModel
from composer.utils import dist
from torch import Tensor
from torchmetrics.text import Perplexity
from transformers import PreTrainedModel

from speed_strategy.composer import TokenDropping
from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import SECTIONS
from speed_strategy.recipe.data.loader import Batch, Epoch, TrainingData
from speed_strategy.recipe.data.packing import IGNORED_LABEL
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.run import step as training
from speed_strategy.recipe.run.progress import Progress
from speed_strategy.recipe.run.step import DropoutStream

# SAM runs each step again at other weights, and Composer adds up the losses of both passes.
SECOND_PASS = "second_pass"


class ComposerLanguageModel(HuggingFaceModel):
    def __init__(self, model: PreTrainedModel, data: TrainingData) -> None:
        super().__init__(model, eval_metrics=[Perplexity(ignore_index=IGNORED_LABEL).set_dtype(torch.float64)])
        self.data = data
        # The share of the step by which Composer multiplies this micro-batch's loss, inverted, and its passes so far.
        self.parts, self.passes = 1.0, 0

    def forward(self, batch: Batch) -> Any:
        return self.model(**self.data.layout.traits.inputs(batch, training=True))

    def loss(self, outputs: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        loss = self.data.objective.loss(outputs, batch, self.parts)
        return {"total": loss, SECOND_PASS: loss.detach()} if self.passes else loss

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Tensor:
        return self.model(**self.data.layout.traits.inputs(batch, training=False)).logits

    def update_metric(self, batch: Batch, outputs: Tensor, metric: Perplexity) -> None:
        training.update_perplexity(metric, outputs, batch)


class StepBatches:
    """This epoch's batches. Composer takes all the micro-batches of a step as one, and cuts that up again.

    Where they may differ in shape, a batch is a list of them. Otherwise it is a dict, as Composer's algorithms expect.
    """

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self.micro_batches: Epoch | None = None
        self._per_step, self._rows = recipe.trainer.accumulate_grad_batches, recipe.data.batch_size
        self._joins = has_one_shape(recipe) and not data.layout.by_length
        self.batch_size = self._rows * self._per_step

    def __len__(self) -> int:
        return 0 if self.micro_batches is None else len(self.micro_batches) // self._per_step

    def __iter__(self) -> Iterator[Batch | list[Batch]]:
        for parts in zip(*[iter(self.micro_batches or ())] * self._per_step, strict=True):
            yield {key: torch.cat([part[key] for part in parts]) for key in parts[0]} if self._joins else list(parts)

    def spec(self) -> DataSpec:
        return DataSpec(
            self,
            split_batch=None if self._joins else lambda batch, size: batch,
            get_num_samples_in_batch=self.count_samples,
            get_num_tokens_in_batch=lambda batch: sum(int(part["attention_mask"].sum()) for part in _parts(batch)),
        )

    def count_samples(self, batch: Batch | list[Batch]) -> int:
        """Composer weighs a micro-batch by this, over its mean for a step among the ranks. So all ranks must agree."""
        return sum(len(part["input_ids"]) if self._joins else self._rows for part in _parts(batch))


def _parts(batch: Batch | list[Batch]) -> list[Batch]:
    return batch if isinstance(batch, list) else [batch]


def has_one_shape(recipe: Recipe) -> bool:
    return recipe.data.packing and not recipe.sequence_length_warmup


class RecipeSteps(Callback):
    def __init__(self, recipe: Recipe, task: ComposerLanguageModel, batches: StepBatches, progress: Progress) -> None:
        self._recipe, self._task, self._batches, self._progress = recipe, task, batches, progress
        self._data, self._samples = task.data, 0
        self.stream = DropoutStream(recipe)

    def epoch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        self._batches.micro_batches = self._data.epoch(step, dist.get_global_rank(), dist.get_world_size())
        state.dataloader_len = len(self._batches)
        self.stream.start_epoch(step, dist.get_global_rank(), dist.get_world_size())

    def batch_start(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        training.set_hyperparameters(state.optimizers[0], self._recipe, step, self._data.lr_scale)
        # By now Composer's SeqLengthWarmup has cut the batch.
        self._data.begin_step(_parts(state.batch), state.device.tensor_to_device(torch.empty(0)).device)
        self._samples, self._task.passes = self._batches.count_samples(state.batch), 0

    def before_forward(self, state: State, logger: Logger) -> None:
        self._task.parts = self._samples / self._batches.count_samples(state.batch)
        training.mark_padding(state.algorithms, state.batch)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._task.passes += 1

    def eval_end(self, state: State, logger: Logger) -> None:
        step, perplexity = int(state.timestamp.batch), float(state.eval_metric_values["Perplexity"])
        self._progress.report_perplexity(step, perplexity)
        training.check_perplexity(perplexity, step)


_USABLE = ("EMA", "GradientClipping", "LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "SAM", "SeqLengthWarmup", "SWA")
_REFUSED = {
    **dict.fromkeys(
        ("Alibi", "Factorize", "GatedLinearUnits", "NoOpModel"),
        "changes the architecture, so that the checkpoint would no longer be a transformers model",
    ),
    "GyroDropout": "needs a duration in epochs and a single rank",
    "LayerFreezing": "leaves an optimizer that Composer can neither save nor resume",
}
_OF_ANY_MODEL = tuple(
    name
    for name in shipped.__all__
    if issubclass(getattr(shipped, name), Algorithm) and name not in ("GyroDropout", "LayerFreezing")
)
_SECTIONS = {section.title().replace("_", ""): section for section in SECTIONS}


def build_algorithms(recipe: Recipe) -> list[Algorithm]:
    entries = [(entry, None) if isinstance(entry, str) else next(iter(entry.items())) for entry in recipe.algorithms]
    names = [str(name) for name, _ in entries]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RecipeError(f"algorithms has {repeated[0]} more than once. Keep one.")
    if "SeqLengthWarmup" in names and not has_one_shape(recipe):
        raise RecipeError(
            "Composer's SeqLengthWarmup needs whole, packed sequences. Remove it from algorithms, and use the "
            "sequence_length_warmup section."
        )
    usable = _OF_ANY_MODEL if recipe.module.class_path else _USABLE
    algorithms = [_build(str(name), options or {}, usable) for name, options in entries]
    if recipe.token_dropping:
        algorithms.append(TokenDropping(**recipe.token_dropping, seed=recipe.seed))
    if recipe.trainer.gradient_clip_val and "GradientClipping" not in names:
        algorithms.append(shipped.GradientClipping("norm", recipe.trainer.gradient_clip_val))
    return algorithms


def check_length_warmup(algorithms: Sequence[Algorithm], data: TrainingData) -> None:
    for warmup in (each for each in algorithms if isinstance(each, shipped.SeqLengthWarmup)):
        if data.layout.by_length:
            raise RecipeError(
                f"Composer's SeqLengthWarmup needs packed sequences, but {data.layout.by_length}. Remove it from "
                "algorithms, and use the sequence_length_warmup section."
            )
        if data.is_chats and (not warmup.truncate or warmup.preserve_end_of_sequence):
            raise RecipeError(
                "With truncate=false or preserve_end_of_sequence=true, SeqLengthWarmup would part answers from their "
                "prompts. Remove that option."
            )


def _build(name: str, options: dict[str, Any], usable: tuple[str, ...]) -> Algorithm:
    if name not in usable:
        raise RecipeError(_refusal(name, usable))
    kind = getattr(shipped, name)
    valid = inspect.signature(kind).parameters
    for key in options:
        if key not in valid:
            raise RecipeError(unknown_name_message(f"option of {name}", str(key), valid))
    if options.get("schedule_swa_lr"):
        raise RecipeError("SWA's schedule_swa_lr would have no effect: the scheduler section sets the learning rate.")
    if name == "GradientClipping" and options.get("clipping_type", "norm") not in (
        kinds := ("adaptive", "norm", "value")
    ):
        raise RecipeError(unknown_name_message("clipping_type", str(options["clipping_type"]), kinds))
    with blame(f"Cannot make {name} from its entry in algorithms", "Correct its options."):
        return kind(**options)


def _refusal(name: str, usable: tuple[str, ...]) -> str:
    if name == "Speed":
        return "Remove Speed from algorithms: trainer.strategy adds it, with the options of the speed section."
    if name in _SECTIONS:
        return f"Remove {name} from algorithms, and give its options in the {_SECTIONS[name]} section."
    if name not in shipped.__all__:
        return unknown_name_message("algorithm", name, usable)
    reason = _REFUSED.get(name, "is made for images or class labels, and a recipe trains a language model")
    return f"{name} {reason}. Remove it from algorithms, or use it with Speed in a script of your own."
