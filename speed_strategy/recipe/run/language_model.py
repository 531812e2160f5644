"""The built-in task, a causal language model: what is made before a fit, and what is said before and after."""

from typing import Any

import torch
from torch import nn

from speed_strategy.data.packing.transformers_models import keep_samples_apart
from speed_strategy.recipe.config.hardware import speed_options
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.config.techniques import metrics_of
from speed_strategy.recipe.data.batches import BatchLayout
from speed_strategy.recipe.data.examples import show_examples
from speed_strategy.recipe.data.fingerprint import record_of
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.sequences import load_split
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.build import build_reference, build_training_model, resumed_config
from speed_strategy.recipe.model.causal_lm import silence_transformers
from speed_strategy.recipe.model.configuration import build_config, read_pretrained_config
from speed_strategy.recipe.model.generate import encode_prompt, end_tokens, generate
from speed_strategy.recipe.model.largest_batch import recipe_steps
from speed_strategy.recipe.model.lora.plan import plan_lora
from speed_strategy.recipe.model.probe import choose_layout
from speed_strategy.recipe.model.quantization.layers import count_weights, describe_packed
from speed_strategy.recipe.model.reference import FrozenModel, blaming_teacher, reference_config, require_same_tokens
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.recipe.run.analysis import analyze
from speed_strategy.recipe.run.progress import in_words
from speed_strategy.recipe.run.selection import select
from speed_strategy.recipe.run.step import check_token_dropping

# The characters of a prompt or an answer that a run shows.
_SHOWN = 300


class LanguageModelJob:
    def __init__(self, recipe: Recipe, backend: Any, saved: Saved | None, ranks: int) -> None:
        silence_transformers()
        self._recipe = recipe
        pretrained = read_pretrained_config(recipe.model)
        self._tokenizer = tokenizer = load_tokenizer(recipe)
        config = resumed_config(build_config(recipe, pretrained, tokenizer), saved)
        theirs = reference_config(recipe, config, tokenizer)
        split = load_split(recipe, tokenizer)
        ids, template = split.train[0].corpus.ids, split.template
        require_same_tokens(recipe, tokenizer, ids)
        self._prompt = encode_prompt("sample.prompt", recipe.sample.prompt, template, tokenizer, config)
        self._lora = plan_lora(recipe.model, config, ids, tokenizer.added, saved)
        torch.manual_seed(recipe.seed)
        speed = speed_options(recipe)
        self._model = model = build_training_model(recipe, config, speed, backend.is_first, self._lora, saved)
        reference = build_reference(recipe, theirs, model, speed, backend.is_first)
        if speed is not None and speed.get("stage") == "auto":
            recipe_steps(recipe, model, reference).attach()
        if recipe.token_dropping:
            check_token_dropping(recipe, model)
        # On other training files, epochs are counted anew.
        hashes, record = record_of([split.train[0].corpus])["hashes"], saved.data if saved else None
        goes_on = record is not None and record["hashes"][: len(hashes)] == hashes
        # A run keeps its way of packing, or its position would be among other sequences.
        in_order = record is not None and goes_on and record.get("in_order", True)
        in_order &= not (recipe.select or recipe.data.separate_documents)
        self._sequences = select(recipe, split, model).sequences(recipe.data, in_order)
        layout = self._layout(reference)
        self._sequences = layout.arrange(self._sequences)
        self._analysis = analyze(self._sequences.train, metrics_of(recipe.techniques()), model, recipe.output_dir)
        if layout.packs(recipe, self._sequences.train):
            for each in filter(None, (model, reference)):
                keep_samples_apart(each)
        self.data = TrainingData(recipe, self._sequences, self._analysis.folder, layout, reference)
        self.data.start(ranks, saved.step if saved else 0, saved.epochs if saved and goes_on else 0, record)
        self.task = backend.build_task(model, self.data)

    def _layout(self, reference: nn.Module | None) -> BatchLayout:
        recipe, name = self._recipe, self._recipe.objective.name
        layout = choose_layout(recipe, self._model, self._sequences)
        if reference is not None and layout.traits.adds_loss:
            raise RecipeError(
                f"objective.name={name} has no place for the term that this {self._model.config.model_type} adds to "
                "its loss. Turn that off in model.config."
            )
        if name == "distill" and isinstance(reference, FrozenModel):
            with blaming_teacher(recipe):
                return layout.shared_with(choose_layout(recipe, reference.frozen, self._sequences))
        return layout.for_pairs() if name == "dpo" else layout

    def describe(self, ranks: int) -> list[str]:
        recipe, model = self._recipe, self._model
        return [
            f"Model: {model.config.model_type}, {count_weights(model)[0]:,} parameters"
            + (f", {model.num_parameters(only_trainable=True):,} of them trained" if recipe.model.lora else ""),
            *describe_packed(self.task),
            *self._lora.lines,
            *([f"Teacher: {recipe.objective.teacher}"] if recipe.objective.teacher else []),
            f"Data: {self._sequences.describe()}, {self.data.describe_steps(ranks)}",
            *self._sequences.omitted,
            *self.data.notes,
            *([self._analysis.describe()] if self._analysis.metrics else []),
            *show_examples(self._sequences, self._tokenizer, start=0, count=1, longest=_SHOWN),
        ]

    def results(self, validation: dict[str, float]) -> list[str]:
        lines = [f"Validation {name}: {value}" for name, value in in_words(validation)]
        return [*lines, f"Tokens trained on: {self.data.tokens_seen:,}"]

    def sample(self) -> str | None:
        if not (count := self._recipe.sample.max_new_tokens):
            return None
        ends = end_tokens(self._recipe.model.pretrained, self._sequences.template, self._tokenizer, self._model.config)
        torch.manual_seed(self._recipe.seed)
        text = generate(self._model.cpu().float(), self._tokenizer, self._prompt, ends, count)
        return ("" if self._sequences.template is None else "\n\n").join(
            filter(None, [self._recipe.sample.prompt, text])
        )
