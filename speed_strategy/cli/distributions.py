"""A metric's distribution, in plain characters that any terminal or log can show."""

from itertools import pairwise
from typing import Any

import numpy as np

# Each bin's label, and its count.
Bins = tuple[list[str], list[int]]

_PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 100)
_BARS = 12
_WIDTH = 48


def percentiles(ascending: np.ndarray) -> str:
    """Percentile p is the least value that p% of the samples don't exceed."""
    titles = [{0: "min", 100: "max"}.get(percent, f"{percent}%") for percent in _PERCENTILES]
    ranks = [max(-(-len(ascending) * percent // 100), 1) for percent in _PERCENTILES]
    values = [ascending[rank - 1].item() for rank in ranks]
    shown = _written(values)
    cells = [shown[value] for value in values]
    width = max(map(len, [*titles, *cells])) + 2
    return "\n".join("".join(text.rjust(width) for text in row) for row in (titles, cells))


def commonest(counts: np.ndarray) -> Bins:
    tokens = [token for token in np.argsort(-counts, kind="stable")[:_BARS] if counts[token]]
    return [str(token) for token in tokens], counts[tokens].tolist()


def doubling_bins(ascending: np.ndarray) -> Bins:
    """For counts of earlier duplicates, where 0 must stand alone and a few clusters may be huge."""
    high = int(ascending[-1])
    starts = [0, *(1 << power for power in range(high.bit_length()))]
    return _between(ascending, starts, [*(start - 1 for start in starts[1:]), high])


def even_bins(ascending: np.ndarray) -> Bins:
    """Bins of one width. A long tail would squeeze all else into the first, so the top 1% then shares the last."""
    low, bulk, high = (ascending[rank].item() for rank in (0, (len(ascending) - 1) * 99 // 100, -1))
    top = bulk if high - bulk > bulk - low > 0 else high
    if isinstance(low, int):
        step = (top - low) // _BARS + 1
        starts = [*range(low, top + 1, step)]
        if starts[-1] + step <= high:
            starts.append(starts[-1] + step)
        ends = [*(start - 1 for start in starts[1:]), high]
    else:
        starts = np.unique(np.linspace(low, top, _BARS + 1)[: None if top < high else -1]).tolist()
        ends = [*starts[1:], high]
    return _between(ascending, starts, ends)


def _between(ascending: np.ndarray, starts: list[Any], ends: list[Any]) -> Bins:
    edges = [*np.searchsorted(ascending, starts).tolist(), len(ascending)]
    shown = _written([*starts, *ends])
    labels = [shown[a] if a == b else f"{shown[a]} to {shown[b]}" for a, b in zip(starts, ends, strict=True)]
    return labels, [after - before for before, after in pairwise(edges)]


def bars(labels: list[str], counts: list[int]) -> str:
    width, most = max(map(len, labels), default=0), max(counts, default=1)
    return "\n".join(
        f"  {label:>{width}} |{'#' * -(-count * _WIDTH // most):<{_WIDTH}} {count:,}"
        for label, count in zip(labels, counts, strict=True)
    )


def _written(numbers: list[float]) -> dict[float, str]:
    """Floats get four digits, or as many as tell them apart."""
    for digits in range(4, 18):
        texts = {number: f"{number:,}" if isinstance(number, int) else f"{number:.{digits}g}" for number in numbers}
        if len(set(texts.values())) == len(texts):
            break
    return texts
