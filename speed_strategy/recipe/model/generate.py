"""Generates text with a trained model."""

import itertools
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from speed_strategy.fusion import fuse
from speed_strategy.recipe.config.builtin import TEMPERATURE, TOP_K
from speed_strategy.recipe.data.chat import dialogues
from speed_strategy.recipe.data.chat.template import Template
from speed_strategy.recipe.data.chat.template_check import CheckedTemplate
from speed_strategy.recipe.data.tokenizer import Tokenizer
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.configuration import context_length, read_generation_config

# Dividing by less could overflow, and would pick the likeliest token anyway.
_COLDEST = 1e-6


def encode_prompt(
    key: str, text: str, template: Template | None, tokenizer: Tokenizer, config: PreTrainedConfig
) -> list[int]:
    with blame(f"Cannot tokenise {key}", "Give it as UTF-8 text."):
        ids = dialogues.encode_prompt(text, template, tokenizer)
    limit = context_length(config)
    if limit is not None and len(ids) >= limit:
        raise RecipeError(f"{key} has {len(ids)} tokens, but the model takes {limit}, the sample included. Shorten it.")
    return ids


def end_tokens(
    pretrained: str | None, template: Template | None, tokenizer: Tokenizer, config: PreTrainedConfig
) -> list[int]:
    """Those that end a sample: the tokenizer's, the model's, and the one that closes an answer in a chat."""
    with blame("Cannot tell which tokens end a sample", "Check the chat template and generation_config.json."):
        named = getattr(read_generation_config(pretrained) or config, "eos_token_id", None)
        turn = None if template is None else CheckedTemplate(template, tokenizer).end_of_turn()
        ends = [tokenizer.end_id, turn, *(named if isinstance(named, list) else [named])]
        return [int(token) for token in ends if token is not None]


def generate(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    prompt: list[int],
    ends: list[int],
    max_new_tokens: int,
    temperature: float = TEMPERATURE,
    top_k: int = TOP_K,
) -> str:
    """What follows the prompt, up to one of `ends` or the end of the model's context. It fuses the model."""
    if (limit := context_length(model.config)) is not None:
        max_new_tokens = min(max_new_tokens, limit - len(prompt))
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k} if temperature >= _COLDEST else {}
    # What is left unset here would come from a pretrained model's own settings.
    model.generation_config = settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=bool(sampling),
        use_cache=True,
        eos_token_id=ends,
        pad_token_id=tokenizer.end_id,
        **sampling,
    )
    fuse(model.eval())
    ids = torch.tensor([prompt], device=model.device)
    with blame("Cannot sample from the model", "If its output is not finite in fp16, use bf16 or fp32."):
        output = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings)  # type: ignore[operator]
    new = list(itertools.takewhile(lambda token: token not in ends, output[0, len(prompt) :].tolist()))
    # A token's text may depend on those before it.
    return tokenizer.decode(prompt + new)[len(tokenizer.decode(prompt)) :]
