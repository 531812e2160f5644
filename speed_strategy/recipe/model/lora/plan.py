"""What a run adapts. Every rank works out the same plan, and a resumed run takes it from its checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from speed_strategy.checkpoint.weight_conversion import to_model_names
from speed_strategy.recipe.config.lora import ALL_LINEAR
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.errors import RecipeError, blame, require_package
from speed_strategy.recipe.model.causal_lm import base_tensors, from_config
from speed_strategy.recipe.model.saved import Saved
from speed_strategy.recipe.model.structure import is_among, stacked_experts
from speed_strategy.zero import copy_of

_ROWS = "trainable_token_indices"
# These don't change which parameters there are, so a resumed run may change them.
_FREE_ON_RESUME = ("lora_alpha", "lora_dropout", "use_rslora")
_MOST_SHOWN = 12
_IDS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 2**12
# So many of the data's commonest tokens show what a learnt row looks like.
_COMMON = 128


@dataclass(frozen=True)
class LoraPlan:
    """`options` are for `add_adapters`, and empty without model.lora. `lines` tell the user of them."""

    options: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


def plan_lora(
    section: ModelSection,
    config: PreTrainedConfig,
    ids: np.ndarray | None = None,
    added: Mapping[int, str] | None = None,
    saved: Saved | None = None,
) -> LoraPlan:
    """`ids` are the training data's, and `added` the tokenizer's added tokens. Without them no weights are read."""
    if not section.lora:
        return LoraPlan()
    require_package("peft", "model.lora")
    from speed_strategy.recipe.model.lora.targets import spelt_out

    with torch.device("meta"):
        model = from_config(config)
    resumes = saved is not None and bool(saved.lora_given)
    options = _resumed(section.lora, saved) if saved is not None and resumes else spelt_out(model, section.lora)
    lines = []
    takes_all = section.lora["target_modules"] == ALL_LINEAR
    if takes_all and stacked_experts(model, dims=(2, 3)) and "target_parameters" not in options:
        lines.append("The experts get no adapters in this run, and stay frozen.")
    ends = _ends(model)
    if _ROWS in section.lora:
        _check_rows(model, section.lora[_ROWS], ends)
    elif ids is not None and added and (layers := [name for name in ends if _takes_rows(name, model, options)]):
        tokens = _unlearnt_tokens(str(section.pretrained), model, ends, ids, added)
        trained = {token for rows in options.get(_ROWS, {}).values() for token in rows}
        if not resumes and tokens:
            options[_ROWS], trained = dict.fromkeys(layers, tokens), set(tokens)
        fates = f"in {' and '.join(layers)} are trained too", "stay frozen, as they were so far"
        for chosen, fate in zip((trained, set(tokens) - trained), fates, strict=True):
            if chosen:
                lines.append(f"The base seems not to have learnt {_listed(chosen, added)}. Their rows {fate}.")
    return LoraPlan(options, lines)


def _resumed(asked: dict[str, Any], saved: Saved) -> dict[str, Any]:
    for key in {**asked, **saved.lora_asked}:
        if key not in _FREE_ON_RESUME and asked.get(key) != saved.lora_asked.get(key):
            raise RecipeError(
                f"resume={saved.path} is of another model: model.lora.{key} is {saved.lora_asked.get(key)} there and "
                f"{asked.get(key)} in the recipe. Use the adapters of the run that wrote it."
            )
    return saved.lora_given | {key: asked[key] for key in _FREE_ON_RESUME}


def _ends(model: PreTrainedModel) -> list[str]:
    """The names of the embedding and the head."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for end in ends for name, module in model.named_modules() if module is end]


def _takes_rows(layer: str, model: PreTrainedModel, options: Mapping[str, Any]) -> bool:
    """Not if it is trained in another way, nor if peft, which goes by the ends of names, would wrap others too."""
    is_saved = any(f"{layer}.".startswith(f"{name}.") for name in options.get("modules_to_save", ()))
    is_ambiguous = any(name.endswith(f".{layer}") for name, _ in model.named_modules())
    return not (is_saved or is_ambiguous or layer in options["target_modules"])


def _check_rows(model: PreTrainedModel, rows: list[int] | dict[str, list[int]], ends: list[str]) -> None:
    from speed_strategy.recipe.model.lora.targets import is_tied

    by_layer, size = rows if isinstance(rows, dict) else {ends[0]: rows}, len(model.get_parameter(f"{ends[0]}.weight"))
    for name, tokens in by_layer.items():
        if not any(is_among(end, [name]) for end in ends):
            raise RecipeError(f"model.lora.{_ROWS} has {name!r}. Name the layers {' and '.join(ends)}.")
        if max(tokens, default=0) >= size:
            raise RecipeError(f"model.lora.{_ROWS} has {max(tokens)}, but the model has {size} tokens. Remove it.")
    differ = not is_among(ends[0], by_layer) or len(set(map(tuple, by_layer.values()))) > 1
    if by_layer and differ and is_tied(model):
        raise RecipeError(f"The embedding and the head share their rows. Give model.lora.{_ROWS} one list of ids.")


def _listed(tokens: set[int], names: Mapping[int, str]) -> str:
    shown = ", ".join(repr(names.get(token, token)) for token in sorted(tokens)[:_MOST_SHOWN])
    return shown + (f" and {len(tokens) - _MOST_SHOWN} more" if len(tokens) > _MOST_SHOWN else "")


def _unlearnt_tokens(
    pretrained: str, model: PreTrainedModel, layers: list[str], ids: np.ndarray, added: Iterable[int]
) -> list[int]:
    """The added tokens of the training data that the base never learnt, such as a chat template's marks.

    `layers` name the embedding and the head in `model`, which needs no values.
    """
    counts = np.zeros(size := len(model.get_parameter(f"{layers[0]}.weight")), dtype=np.int64)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        counts += np.bincount(ids[start : start + _IDS_AT_ONCE], minlength=size)
    candidates = [token for token in sorted(added) if counts[token]]
    if not candidates:
        return []
    common = [int(token) for token in np.argsort(-counts, kind="stable")[:_COMMON] if counts[token]]
    with blame(f"Cannot load the weights of model.pretrained={pretrained}", "Check that it is a complete model."):
        found = torch.stack([looks_unlearnt(matrix, candidates, common) for matrix in _read(pretrained, model, layers)])
    return [token for token, is_unlearnt in zip(candidates, found.any(dim=0), strict=True) if is_unlearnt]


@torch.no_grad()
def looks_unlearnt(matrix: Tensor, candidates: list[int], common: list[int]) -> Tensor:
    """It errs towards yes: to train a row needlessly does no harm."""
    ids = torch.tensor(candidates + common)
    rows, total, nearest = matrix[ids].float(), torch.zeros(matrix.shape[1]), torch.full(ids.shape, -1.0)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        others = matrix[start : start + _ROWS_AT_ONCE].float()
        cosines = F.normalize(rows) @ F.normalize(others).T
        cosines[ids.unsqueeze(1) == torch.arange(start, start + len(others))] = -1
        total, nearest = total + others.sum(dim=0), nearest.maximum(cosines.amax(dim=1))

    def is_below(values: Tensor, fraction: float) -> Tensor:
        return values[: len(candidates)] < fraction * values[len(candidates) :].median()

    return (
        # Zeroed, or shrunk by weight decay alone.
        is_below(rows.norm(dim=1), 1 / 2)
        # Added after training, as the mean of the others.
        | is_below((rows - total / len(matrix)).norm(dim=1), 1 / 2)
        # In a head, all tokens that never occur get the same gradient, and so end up alike.
        | is_below(1 - nearest, 1 / 4)
        # Still at its random start, so that it is like no other row.
        | is_below(nearest, 1 / 2)
    )


def _read(pretrained: str, model: PreTrainedModel, layers: list[str]) -> Iterator[Tensor]:
    """Only these layers' weights. Every rank reads them, since all must choose alike before they can talk."""
    weights, _ = to_model_names(model, base_tensors(pretrained))
    # The files have tied weights under any one of their names.
    wanted = {model.get_parameter(f"{layer}.weight") for layer in layers}
    names = (name for name, param in model.named_parameters(remove_duplicate=False) if param in wanted)
    return (copy_of(weights[name]) for name in names if name in weights)
