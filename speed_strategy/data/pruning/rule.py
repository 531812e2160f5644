"""Which samples a pass keeps, and their weights: InfoBatch (Qin et al., arXiv 2303.04947) with a fixed count."""

import numpy as np


def prune(losses: np.ndarray, sizes: np.ndarray, keep: float, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions to keep, and weights that make the expected gradient of a mean over them that of all samples.

    Args:
        losses: Each sample's last loss. One that isn't finite is always kept.
        sizes: What each sample adds to the denominator of a batch's mean, such as its tokens. 0 if unknown.
        keep: The share to keep of those that have a loss.
        keys: A random number for each sample.
    """
    known = np.flatnonzero(np.isfinite(losses))
    kept = max(1, round(keep * len(known)))
    if (left_out := len(known) - kept) <= 0:
        return np.arange(len(losses)), np.ones(len(losses), np.float32)
    values = losses[known].astype(np.float64)
    # The paper draws from those below the mean. Where they are few, the survivors would get very large weights.
    count = max(int((values < values.mean()).sum()), left_out + min(left_out, -(-kept // 2)))
    learnt = known[np.argsort(values, kind="stable")[:count]]
    chances = np.ones(len(losses))
    chances[learnt] = 1 - left_out / count
    positions = np.delete(np.arange(len(losses)), learnt[np.argsort(keys[learnt])[:left_out]])
    sizes = np.where(sizes > 0, sizes, sizes[sizes > 0].mean(dtype=np.float64) if sizes.any() else 1.0)
    return positions, (np.average(chances, weights=sizes) / chances[positions]).astype(np.float32)
