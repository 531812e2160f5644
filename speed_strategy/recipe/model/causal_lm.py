"""Builds or loads a transformers causal language model."""

import sys
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy._compat import CudaDeviceProperties
from speed_strategy._transformers_compat import (
    configured_attention,
    experts_implementation,
    find_model_file,
    set_experts_implementation,
)
from speed_strategy.checkpoint.pretrained import read_folder
from speed_strategy.recipe.config.model import FLASH, ModelSection
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.attention import (
    require_flash,
    use_flash_where_it_runs,
    without_flash,
    without_hub_kernels,
)
from speed_strategy.recipe.model.configuration import FIX_CONFIG, auto_class, from_tensors, known_config
from speed_strategy.recipe.model.quantization.layers import QuantizedLayer


def build_model(section: ModelSection, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model on the CPU, in training mode, with what text doesn't reach frozen."""
    if (attention := section.attn_implementation) is not None:
        with torch.device("meta"):  # To refuse it before any weights load.
            outline = from_config(config)
        if attention in FLASH:
            require_flash(attention, outline)
    if section.pretrained is None:
        model = from_config(config, dtype)
    else:
        model = _load_weights(section.pretrained, config, dtype, keeps_files_open=section.quantization is None)
    # Sizes that don't fit each other often show only in a forward pass.
    with blame(f"The {config.model_type} that model.config describes cannot run", FIX_CONFIG), torch.no_grad():
        model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    return model.train()


@without_hub_kernels()
def from_config(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    attention = configured_attention(config)
    with blame(f"Cannot build a {config.model_type} from model.config", FIX_CONFIG):
        config = known_config(without_flash(config))
        try:
            model = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
        except ValueError as error:
            if attention == "sdpa" and "scaled_dot_product_attention" in str(error):
                raise RecipeError(f"A {config.model_type} has no sdpa. Set model.attn_implementation=eager.") from error
            raise
        return _prepared(model, attention)


def base_tensors(name: str) -> dict[str, torch.Tensor]:
    """Of a folder or a model on the Hub. They are read when used."""
    if (stored := read_folder(partial(find_model_file, name))) is None:
        raise FileNotFoundError("it has no weights")
    return stored


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


@without_hub_kernels()
def _load_weights(name: str, config: PreTrainedConfig, dtype: torch.dtype, keeps_files_open: bool) -> PreTrainedModel:
    attention, is_quantized = configured_attention(config), getattr(config, "quantization_config", None)
    with blame(f"Cannot load the weights of model.pretrained={name}", "Check that it is a complete model."):
        config = known_config(without_flash(config))
        load: Any = auto_class(config).from_pretrained if keeps_files_open else from_tensors
        loaded = load(
            name if keeps_files_open else base_tensors(name),
            config=config,
            dtype=dtype,
            # Or on a GPU it would fetch code from the Hub at the first validation, and swap that in for layers.
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    if untrained := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise RecipeError(
            f"model.pretrained={name} lacks {len(untrained)} of the model's weights, or has them in another shape, "
            f"starting with {untrained[0]}. Remove from model.config the keys that change the model's size."
        )
    if is_quantized:
        _cast_dequantized(model, dtype)
    # transformers doesn't tie weights that differ in the files, but leaves the configuration saying so.
    if model.get_expanded_tied_weights_keys(all_submodels=True).keys() - model.all_tied_weights_keys.keys():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return _prepared(model, attention)


def _cast_dequantized(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Some versions of transformers dequantize MXFP4 to bf16 whatever the dtype, and adapters would train in that."""
    for layer in model.modules():
        for name, param in [*layer.named_parameters(recurse=False)]:
            if param.dtype != torch.bfloat16 or param.dtype == dtype:
                continue
            if isinstance(layer, QuantizedLayer) and name in layer.packed:
                param.data, layer.weight_dtype = param.new_zeros((), dtype=dtype).expand(param.shape), dtype
            else:
                # A new parameter, so that a model that is built in mapped files gets one for it.
                layer.register_parameter(name, torch.nn.Parameter(param.to(dtype), param.requires_grad))


def _prepared(model: PreTrainedModel, attention: str | None) -> PreTrainedModel:
    if attention in FLASH:
        use_flash_where_it_runs(attention, model)
    # To choose a kernel for experts, transformers reads a property of the GPU that an older torch lacks.
    if torch.version.cuda and not hasattr(CudaDeviceProperties, "memory_clock_rate"):
        for config in (getattr(module, "config", None) for module in model.modules()):
            if experts_implementation(config) == "auto":
                set_experts_implementation(config, "grouped_mm")
    return _freeze_towers(model)


def _freeze_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Freeze the vision and audio towers, since text gives them no gradient, which DDP refuses.

    This goes by structure, so it works on the meta device.
    """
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
