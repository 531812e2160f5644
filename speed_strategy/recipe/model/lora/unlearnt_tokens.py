"""Finds the added tokens of the training data that a base never learnt, such as a chat template's marks."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from speed_strategy.checkpoint.weight_conversion import to_model_names
from speed_strategy.recipe.errors import blame
from speed_strategy.recipe.model.base_files import base_tensors
from speed_strategy.zero import copy_of

_IDS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 2**12
# So many of the data's commonest tokens show what a learnt row looks like.
_COMMON = 128


def unlearnt_tokens(
    pretrained: str, model: PreTrainedModel, layers: list[str], ids: np.ndarray, added: Iterable[int]
) -> list[int]:
    """`layers` name the embedding and the head in `model`, which needs no values."""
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
