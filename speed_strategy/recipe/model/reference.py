"""The model that the trained one is compared with: DPO's reference, or distillation's teacher."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.tokenizer import PretrainedTokenizer, Tokenizer
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.configuration import build_config, read_pretrained_config

# The name under which a trainer's module holds it, beside `model`.
REFERENCE = "reference"
_IDS_COMPARED = 2**22


class FrozenModel(nn.Module):
    """The engine shards and fuses it with the trained model, but no checkpoint has it."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.frozen = model.requires_grad_(False).eval()
        self.register_load_state_dict_post_hook(_expect_no_weights)

    @torch.no_grad()
    def forward(self, trained: nn.Module, inputs: dict[str, Any]) -> Tensor:
        return self.frozen(**inputs).logits

    def train(self, mode: bool = True) -> "FrozenModel":
        return self

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        return {} if destination is None else destination


def _expect_no_weights(module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if f"{REFERENCE}.frozen." not in key]


class WithoutAdapters(nn.Module):
    """The trained model's own base, which takes no further memory."""

    @torch.no_grad()
    def forward(self, trained: nn.Module, inputs: dict[str, Any]) -> Tensor:
        from speed_strategy.recipe._compat import adapters_off

        with adapters_off(trained):
            return trained(**inputs).logits


def frozen_section(recipe: Recipe) -> ModelSection | None:
    """What describes the objective's second model, if it needs one."""
    if recipe.objective.name == "distill":
        return replace(recipe.model, pretrained=recipe.objective.teacher, config={}, lora={})
    # A trained bias is the base's own, and stays when the adapters are off.
    if recipe.objective.name == "dpo" and (not recipe.model.lora or recipe.model.lora.get("bias", "none") != "none"):
        return replace(recipe.model, lora={})
    return None


def reference_config(recipe: Recipe, student: PreTrainedConfig, tokenizer: Tokenizer) -> PreTrainedConfig:
    """The teacher's, or else a copy of the model's own."""
    if recipe.objective.name != "distill" or (section := frozen_section(recipe)) is None:
        return copy.deepcopy(student)
    with blaming_teacher(recipe):
        config = build_config(replace(recipe, model=section), read_pretrained_config(section), tokenizer)
    if (theirs := config.get_text_config().vocab_size) < (ours := student.get_text_config().vocab_size):
        raise RecipeError(
            f"objective.teacher={section.pretrained} predicts {theirs:,} tokens, and the student {ours:,}. "
            "Choose a teacher with the student's vocabulary."
        )
    return config


def require_same_tokens(recipe: Recipe, tokenizer: Tokenizer, ids: np.ndarray) -> None:
    """Ids must mean the same to the teacher. data.tokenizer stands for both models' own."""
    if recipe.objective.teacher is None or recipe.data.tokenizer is not None:
        return
    teachers = PretrainedTokenizer(recipe.objective.teacher, "objective.teacher")
    for token in np.unique(ids[:_IDS_COMPARED]).tolist():
        ours, theirs = tokenizer.spell([token]), teachers.spell([token]) if token < teachers.vocab_size else None
        if ours != theirs:
            raise RecipeError(
                f"objective.teacher={recipe.objective.teacher} has another tokenizer: token {token} is {theirs!r} "
                f"there, and {ours!r} for the student. Choose a teacher with the student's tokenizer."
            )


@contextmanager
def blaming_teacher(recipe: Recipe) -> Iterator[None]:
    """A teacher is loaded as model.pretrained is, and so gets that key's errors."""
    try:
        yield
    except RecipeError as error:
        if (name := recipe.objective.teacher) is None:
            raise
        raise RecipeError(f"For objective.teacher={name}: {str(error).replace('model.pretrained=', '')}") from error


def remove_dropout(model: nn.Module) -> None:
    """DPO would take its noise for a reward. That of model.lora stays, since the recipe asks for it."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and key.endswith(("dropout", "pdrop", "layerdrop", "jitter_noise")):
                setattr(module, key, 0.0)
