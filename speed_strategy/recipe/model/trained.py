"""The model and tokenizer of a run, from its checkpoint."""

from typing import Any

import torch
from transformers import PreTrainedModel

from speed_strategy.recipe.config.builtin import BYTE_TOKENIZER
from speed_strategy.recipe.data.tokenizer import ByteTokenizer, PretrainedTokenizer, Tokenizer
from speed_strategy.recipe.errors import blame
from speed_strategy.recipe.model.causal_lm import from_config, silence_transformers
from speed_strategy.recipe.model.configuration import stored_config
from speed_strategy.recipe.model.lora.merge import plain_weights
from speed_strategy.recipe.model.vetting import vetted


def load_trained(checkpoint: dict[str, Any], dtype: torch.dtype, device: str) -> tuple[PreTrainedModel, Tokenizer]:
    """Adapters are merged, since a layer that has one isn't fused. Weights are read one at a time."""
    silence_transformers()
    checkpoint = vetted(checkpoint)
    with blame("Cannot build the checkpoint's model", "Use the version of transformers in the run's versions.yaml."):
        recipe = checkpoint["recipe"]
        name = recipe["data"]["tokenizer"] or recipe["model"]["pretrained"] or BYTE_TOKENIZER
        tokenizer = ByteTokenizer() if name == BYTE_TOKENIZER else PretrainedTokenizer(name, "the run's data.tokenizer")
        with torch.device(device):
            model = from_config(stored_config(checkpoint), dtype)
        model.load_state_dict(plain_weights(checkpoint))
    return model, tokenizer
