"""Where the documents of packed rows lie, and attention within each on torch's variable-length kernels for GPUs.

`torch.nn.attention.varlen` calls the same FlashAttention op, but only in new versions of torch, and without dropout.
"""

import numpy as np
import torch
from torch import Tensor

from speed_strategy._compat import efficient_attention_forward, flash_attention_forward

# Each document is a layer of a kernel's grid.
_MOST_DOCUMENTS = 2**16 - 1
# Not every GPU has the shared memory for FlashAttention's backward pass on wider heads.
_WIDEST_EVERYWHERE, _WIDEST = 192, 256


class Documents:
    """For `attention(documents=)`. Made once from numbers on the host, it serves every layer with no wait for a GPU.

    Args:
        numbers: Integers, [batch, sequence]. Each run of equal ones is a document.
        device: That of the queries.
    """

    def __init__(self, numbers: Tensor, device: torch.device | str) -> None:
        if not isinstance(numbers, Tensor) or numbers.dtype.is_floating_point or numbers.ndim != 2:
            raise TypeError("Documents needs a tensor of integers, [batch, sequence], with a number for each token.")
        on_host = numbers.cpu().numpy()
        is_first = np.ones(on_host.shape, bool)
        is_first[:, 1:] = on_host[:, 1:] != on_host[:, :-1]
        edges = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
        self.numbers, self.edges = sent(numbers, device), sent(torch.from_numpy(edges), device)
        self._longest = int(np.diff(edges).max(initial=0))

    @property
    def longest(self) -> int:
        """No document is longer. Compiled code gets a bound that doesn't change with the batch."""
        return self.numbers.shape[1] if torch.compiler.is_compiling() else self._longest


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy from memory that isn't pinned would wait for the GPU."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def attend_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    causal: bool,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor | None:
    """None if neither kernel takes the call. Arguments are those of `attention`, and have been checked."""
    (batch, heads, length, width), generation = query.shape, _generation(query.device)
    if width % 8 or value.shape[3] % 8 or len(documents.edges) > _MOST_DOCUMENTS or dropout == 1:
        return None
    window = None if window is None or window >= documents.longest else int(window)
    edges, longest = (documents.edges,) * 2, (documents.longest,) * 2
    widest = _WIDEST if generation in (80, 90) else _WIDEST_EVERYWHERE
    is_recent = generation >= 80
    if query.dtype.itemsize == 2 and is_recent and _has_flash() and width == value.shape[3] <= widest:
        before = None if window is None else window - 1
        out = flash_attention_forward(
            *map(_by_token, (query, key, value)), *edges, *longest, dropout, causal, False,
            scale=scale, window_size_left=before, window_size_right=0 if window and causal else before,
        )[0]  # fmt: skip
    # Autograd doesn't hand a window on to this kernel's backward pass.
    elif window is None and not dropout and generation >= 50 and (is_recent or query.dtype != torch.bfloat16):
        if (copies := heads // key.shape[1]) > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        tensors = [_by_token(each)[None] for each in (query, key, value)]
        out = efficient_attention_forward(*tensors, None, *edges, *longest, 0.0, int(causal), True, scale=scale)[0][0]
    else:
        return None
    return out.unflatten(0, (batch, length)).transpose(1, 2)


def _by_token(tensor: Tensor) -> Tensor:
    """[tokens, heads, width]. The kernels read 16 bytes at a time, which a part of a wider tensor may not allow."""
    return tensor.transpose(1, 2).contiguous().flatten(0, 1)


@torch.compiler.assume_constant_result
def _generation(device: torch.device) -> int:
    """Such as 80 for an A100. AMD's GPUs have other kernels behind these ops, with other limits."""
    major, minor = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    return 10 * major + minor


@torch.compiler.assume_constant_result
def _has_flash() -> bool:
    return torch.backends.cuda.is_flash_attention_available()
