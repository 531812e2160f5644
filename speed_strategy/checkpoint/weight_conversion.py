"""Applies transformers' conversions between a model's weights and the tensors in its files, lazily.

Most conversions only rename. Others fuse or split, as for experts, and need all the tensors of one group in memory.
Importing this module needs transformers 5.10 or later.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from speed_strategy._transformers_compat import set_weight_conversions, weight_conversions
from speed_strategy.zero.state_dict.lazy_tensor import LazyTensor, copy_of, dense_like

Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def to_model_names(model: Any, stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The weights that `from_pretrained` makes of these tensors, and the keys that it has no place for.

    As there, the model remembers the conversions that applied, and is saved through their reverse.
    """
    transforms, places, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    weights: dict[str, Tensor] = {}
    patterns: dict[str, str] = {}
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unused = []
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, places)
        if name not in places and key in places:
            name, pattern = key, None
        if name not in places:
            unused.append(key)
        elif pattern is None:
            weights.setdefault(name, stored[key])
        else:
            groups[name][key], patterns[key] = stored[key], pattern

    def convert(name: str, group: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(by_pattern[patterns[next(iter(group))]])
        for key in list(group):
            converter.add_tensor(name, key, patterns[key], group.pop(key))  # type: ignore[arg-type]
        try:
            made: dict[str, Any] = converter.convert(name, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"The tensors that make up {name} don't fit each other: {error}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    set_weight_conversions(model, [transform for transform in transforms if transform.was_used()])
    return weights | _when_read([(partial(convert, name), group) for name, group in groups.items()]), unused


def to_file_names(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` makes of these weights."""
    transforms = weight_conversions(model)
    transforms = get_model_conversion_mapping(model) if transforms is None else transforms
    converters: list[Any] = [each.reverse_transform() for each in transforms[::-1] if isinstance(each, WeightConverter)]
    groups: dict[str | None, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        key, pattern = rename_source_key(name, [], converters)
        groups[None if pattern is None else key][name] = weight
    revert = partial(revert_weight_conversion, model)
    return revert(groups.pop(None, {})) | _when_read([(revert, group) for group in groups.values()])


def _when_read(groups: list[tuple[Convert, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """A conversion on the meta device tells the names and shapes."""

    @lru_cache(maxsize=1)  # A group's tensors are read one after another, and in several blocks.
    def converted(index: int) -> dict[str, Tensor]:
        converted.cache_clear()
        convert, group = groups[index]
        return {key: made.contiguous() for key, made in convert({k: copy_of(t) for k, t in group.items()}).items()}

    def read(index: int, key: str, start: int, stop: int) -> Tensor:
        return converted(index)[key].view(-1)[start:stop]

    return {
        key: LazyTensor(like.new_empty(like.shape), partial(read, index, key))
        for index, (convert, group) in enumerate(groups)
        for key, like in convert({name: dense_like(tensor) for name, tensor in group.items()}).items()
    }
