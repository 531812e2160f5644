"""Computes each sharded gradient's 2-norm from the shards, for user code that needs nothing more of it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.grads.gradients import ShardedGradients
from speed_strategy.zero.grads.lazy_grad import Gradient, PendingScale
from speed_strategy.zero.offload.placement import load


class GradientNorms:
    """Lets `clip_grad_norm_` work on shards. Ranks exchange one number for each parameter, and put off the scaling."""

    def __init__(self, buckets: Sequence[ShardedGradients], ranks: ProcessGroups, shard_server: ShardServer) -> None:
        self.was_read = False
        self._items = [item for gradients in buckets for item in gradients.items]
        self._indices = {item: index for index, item in enumerate(self._items)}
        self._ranks, self._shard_server = ranks, shard_server
        self._holds_final_mean = False
        self._norms: Tensor | None = None
        self._factor: tuple[Tensor, int] | None = None
        self._scaled: dict[PendingScale, PendingScale] = {}
        self._key = shard_server.offer(lambda: {"shard": self._squares()})
        for item in self._items:
            item.norm_from_shards, item.scale_shards = partial(self._norm, item), partial(self._scale, item)

    def after_reduction(self, last: bool, was_read: bool) -> None:
        """All ranks call this together. Code that read the last norms will probably read these."""
        self._holds_final_mean, self._norms, self._factor = last, None, None
        if last and was_read:
            self._norms, self.was_read = self._ranks.sum(self._squares()).sqrt(), False

    def _norm(self, item: Gradient) -> Tensor | None:
        """The gradient's norm, or None if the shards alone can't give it."""
        if not self._is_in_shards(item):
            return None
        self.was_read = True
        if self._norms is None:
            squares = self._shard_server.read_shards(self._key, self._ranks.device)
            self._norms = squares.view(self._ranks.size, -1).sum(0).sqrt()
        norm = self._norms[self._indices[item]]
        return (norm if item.pending.scale is None else norm * item.pending.scale.abs()).to(item.info.dtype, copy=True)

    def _scale(self, item: Gradient, factor: Tensor) -> bool:
        """Add a 0-dim factor to the pending scale, if that is possible.

        Gradients that had the same `PendingScale` get the same new one, so that one launch still updates them all.
        """
        if not self._is_in_shards(item) or factor.is_inference():
            return False
        if self._factor is None or self._factor[0] is not factor or self._factor[1] != factor._version:
            self._factor, self._scaled = (factor, factor._version), {}
        if item.pending not in self._scaled:
            scale = factor.detach().to(self._ranks.device, torch.float32, copy=True)
            self._scaled[item.pending] = PendingScale(
                scale if item.pending.scale is None else scale * item.pending.scale
            )
        item.pending = self._scaled[item.pending]
        return True

    def _is_in_shards(self, item: Gradient) -> bool:
        plain = item.pending.limit is None and item.info.dtype == torch.float32
        return self._holds_final_mean and item.reduced and item.local is None and plain

    @torch.no_grad()
    def _squares(self) -> Tensor:
        """The sum of squares of this rank's part of each gradient, without its pending scale."""
        device = self._ranks.device
        nothing = torch.zeros((), device=device)
        norms = [
            nothing if item.info.segment is None else _vector_norm(load(item.owned(), device)) for item in self._items
        ]
        return torch.stack([nothing, *norms])[1:].double().square()


def _vector_norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values).float()
