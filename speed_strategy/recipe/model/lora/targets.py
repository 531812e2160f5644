"""Turns the patterns of model.lora into the full names of what can be adapted, and later merged, in one model."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from speed_strategy.recipe._compat import is_refused_in_mamba
from speed_strategy.recipe.config.lora import ALL_LINEAR
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.model.lora.adapters import asking_peft, peft_config
from speed_strategy.recipe.model.structure import acts_as_its_kind, is_among, is_read_directly, stacked_experts

_FILTERS = ("exclude_modules", "layers_to_transform", "layers_pattern")


def spelt_out(model: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """`model` is on the meta device, so that every rank finds the same. What it has frozen, text doesn't reach."""
    chosen = {key: value for key, value in options.items() if key not in _FILTERS} | _modules_to_save(model, options)
    takes_all = options["target_modules"] == ALL_LINEAR
    with asking_peft():
        # peft would refuse to narrow all-linear by layers_to_transform.
        config = peft_config({**options, **chosen, "target_modules": [] if takes_all else options["target_modules"]})
        converted = copy.deepcopy(config)
        if not takes_all:
            # This gives `up_proj` or `w1` its meaning in a model that stacks its experts in one parameter.
            convert_peft_config_for_transformers(converted, model, None)
        elif config.target_parameters is None and not (config.use_dora or config.lora_bias):  # peft refuses those.
            converted.target_parameters = stacked_experts(model)
        parameters = _parameters(model, config, converted.target_parameters or ())
        layers = _layers(model, config, parameters, takes_all)
    if not (layers or parameters):
        raise RecipeError(
            "Cannot add the adapters: model.lora selects no layer that text passes through. "
            "Correct model.lora.target_modules, or the keys that narrow it."
        )
    _require_found("target_parameters", config.target_parameters, parameters)
    if isinstance(config.target_modules, set):
        _require_found("target_modules", converted.target_modules, _reached(model))
    chosen |= {key: getattr(converted, key) for key in ("rank_pattern", "alpha_pattern")}
    chosen |= {"target_parameters": parameters}
    return {key: value for key, value in chosen.items() if value not in ([], {})} | {"target_modules": layers}


def _layers(model: PreTrainedModel, config: Any, parameters: list[str], takes_all: bool) -> list[str]:
    layers = _reached(model)
    if takes_all:
        head = model.get_output_embeddings()
        layers = {name: m for name, m in layers.items() if isinstance(m, nn.Linear | Conv1D) and m is not head}
        config = _targeting(config, layers)
    holders = Counter(param for module in model.modules() for param in module.parameters(recurse=False))
    owners, found = {name.rpartition(".")[0] for name in parameters}, []
    for name in (name for name in layers if check_target_module_exists(config, name) and name not in owners):
        if (reason := _obstacle(model, name, config, holders)) is None:
            found.append(name)
        elif not takes_all:
            raise RecipeError(
                f"model.lora.target_modules takes in {name}, which {reason}. "
                "Leave it out, or train all of it with model.lora.modules_to_save."
            )
    return found


def _parameters(model: PreTrainedModel, config: Any, targets: Iterable[str]) -> list[str]:
    """The keys that narrow the choice of layers apply to the layers that hold these."""
    names = [name for name, param in model.named_parameters() if param.requires_grad and is_among(name, targets)]
    owners = {name: name.rpartition(".")[0] for name in names}
    config = _targeting(config, owners.values())
    return [name for name, owner in owners.items() if check_target_module_exists(config, owner)]


def _modules_to_save(model: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    reached = _reached(model)
    _require_found("modules_to_save", options.get("modules_to_save"), reached)
    saved = {name: module for name, module in reached.items() if is_among(name, options.get("modules_to_save", ()))}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not is_tied(model) or not {embedding, head} & set(saved.values()):
        return {"modules_to_save": list(saved)}
    if options.get("ensure_weight_tying") is False or head.bias is not None:
        raise RecipeError(
            "model.lora.modules_to_save would untie the embedding from the head, which an export can't show. Train "
            "rows with model.lora.trainable_token_indices, or if the head has no bias, remove ensure_weight_tying."
        )
    both = [name for name, module in reached.items() if module in (embedding, head)]
    return {"modules_to_save": list(dict.fromkeys([*saved, *both])), "ensure_weight_tying": True}


def is_tied(model: PreTrainedModel) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def _targeting(config: Any, names: Iterable[str]) -> Any:
    """peft doesn't narrow full names by layers_to_transform."""
    config = copy.copy(config)
    config.target_modules = {name.rpartition(".")[2] for name in names}
    return config


def _reached(model: PreTrainedModel) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if name and any(p.requires_grad for p in m.parameters())}


def _require_found(key: str, targets: Iterable[str] | None, names: Collection[str]) -> None:
    """peft complains only if no name at all is found."""
    for target in sorted(targets or ()):
        if not any(is_among(name, [target]) for name in names):
            raise RecipeError(
                f"model.lora.{key} has {target!r}, but the model has no layer of that name that text passes through."
            )


def _obstacle(model: PreTrainedModel, name: str, config: Any, holders: Counter) -> str | None:
    """Why an adapter on this layer would have no effect, or another one once it is merged. None if it would work.

    `config` is peft's, and `holders` counts the layers that have each parameter.
    """
    layer: Any = model.get_submodule(name)
    if not isinstance(layer, nn.Linear | Conv1D | nn.Embedding) or not acts_as_its_kind(layer):
        return "is no plain linear layer or embedding"
    if holders[layer.weight] > 1:
        return "shares its weight with another layer"
    if is_read_directly(model, name):
        return "has its weight read directly, so that an adapter would be passed by"
    if is_refused_in_mamba(config, model, name.rpartition(".")[2]):
        return "peft doesn't adapt in a Mamba model"
    if config.lora_bias and getattr(layer, "bias", None) is None:
        raise RecipeError(f"model.lora.lora_bias can't be merged into {name}, which has no bias. Leave out either.")
    return None
