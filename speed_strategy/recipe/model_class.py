"""Which class of transformers a configuration stands for, and which of its parts text trains."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)


def auto_class(config: PreTrainedConfig) -> Any:
    """A multimodal base keeps its own class, of which `AutoModelForCausalLM` may build only the text part.

    Returns None for a model that doesn't continue text.
    """
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    is_multimodal = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if causal is None:
        return AutoModelForMultimodalLM if is_multimodal else None
    is_another = config.architectures and causal not in config.architectures
    return AutoModelForMultimodalLM if is_multimodal and is_another else AutoModelForCausalLM


def known_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """`AutoModelForCausalLM` builds some text classes only from the multimodal configuration that holds theirs."""
    if auto_class(config) is None:
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() & MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys():
            if (whole := CONFIG_MAPPING[model_type]).sub_configs.get("text_config") is type(config):
                return whole(text_config=config)  # type: ignore[call-arg]
    return config


def freeze_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Text gives them no gradient, which DDP refuses. This goes by structure, so it works on the meta device."""
    if model.config.get_text_config() is not model.config:
        text = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
        trained = {parameter for part in text if part is not None for parameter in part.parameters()}
        for parameter in set(model.parameters()) - trained:
            parameter.requires_grad_(False)
    # Some models have them inside the decoder.
    towers = [getattr(model.config, name) for name in ("vision_config", "audio_config") if name in model.config]
    for module in model.modules():
        if type(getattr(module, "config", None)) in map(type, filter(None, towers)):
            module.requires_grad_(False)
    return model
