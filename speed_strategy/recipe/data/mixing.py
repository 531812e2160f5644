"""Makes one epoch of the rows of several sources."""

from collections.abc import Sequence

import numpy as np

from speed_strategy.recipe.data.packing import Rows, concatenate
from speed_strategy.recipe.errors import RecipeError

_MOST_PASSES = 100


def counts_by_weight(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """The fewest rows of each source that are in the weights' proportion and leave none out."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if scale * sum(weights) > _MOST_PASSES * sum(sizes):
        raise RecipeError(
            f"The weights of data.path make an epoch of more than {_MOST_PASSES} times its {sum(sizes):,} examples, "
            "since an epoch has all of every source. Raise the smallest weight, or give that source fewer examples."
        )
    return [round(scale * weight) for weight in weights]


def mix(parts: Sequence[Rows], counts: Sequence[int]) -> Rows:
    """`counts` rows of each, in passes over it. All are of one corpus, and not yet joined."""
    if len(parts) == 1:
        return parts[0]
    picks, offset = [], 0
    for rows, count in zip(parts, counts, strict=True):
        passes, rest = divmod(count, len(rows))
        # A part of a pass takes rows from all over the source, which may be sorted.
        extra = np.arange(rest) * len(rows) // max(rest, 1)
        picks.append(offset + np.concatenate([np.tile(np.arange(len(rows)), passes), extra]))
        offset += len(rows)
    # The sources take turns, so that an example's repeats are as far apart as they can be.
    order = np.concatenate([(np.arange(count) + 0.5) / count for count in counts]).argsort(kind="stable")
    return concatenate(parts).take(np.concatenate(picks)[order])
