"""Makes one epoch of the rows of several sources."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from speed_strategy.recipe.data.packing import Rows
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
    each, picks, offset = 1 + parts[0].pairs, [], 0
    for rows, count in zip(parts, counts, strict=True):
        passes, rest = divmod(count, len(rows))
        # A part of a pass takes rows from all over the source, which may be sorted.
        extra = np.arange(rest) * len(rows) // max(rest, 1)
        picks.append(offset + np.concatenate([np.tile(np.arange(len(rows)), passes), extra]))
        offset += len(rows)
    # Neighbours are packed together, so the sources take turns, which also keeps an example apart from its repeats.
    order = np.concatenate([(np.arange(count) + 0.5) / count for count in counts]).argsort(kind="stable")
    stretches = (np.concatenate(picks)[order, None] * each + np.arange(each)).ravel()
    return replace(
        parts[0],
        starts=np.concatenate([rows.starts for rows in parts])[stretches],
        lengths=np.concatenate([rows.lengths for rows in parts])[stretches],
        firsts=np.arange(0, len(stretches) + 1, 2) if parts[0].pairs else None,
    )
