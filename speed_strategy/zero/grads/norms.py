"""The 2-norm of each sharded gradient, for user code that wants no more of it than that."""

from collections.abc import Sequence

import torch
from torch import Tensor

from speed_strategy.zero.comm.groups import Ranks
from speed_strategy.zero.comm.shard_server import Peers
from speed_strategy.zero.grads.gradients import Edit, Gradient, ShardedGradients
from speed_strategy.zero.offload.placement import load


class GradientNorms:
    """Lets `clip_grad_norm_` work on the shares: ranks exchange one number for each parameter, and note a factor."""

    def __init__(self, buckets: Sequence[ShardedGradients], ranks: Ranks, peers: Peers) -> None:
        self.was_read = False
        self._items = [item for gradients in buckets for item in gradients.items]
        self._indices = {item: index for index, item in enumerate(self._items)}
        self._ranks, self._peers = ranks, peers
        self._whole_means = False
        self._norms: Tensor | None = None
        self._factor: tuple[Tensor, int] | None = None
        self._scaled: dict[Edit, Edit] = {}
        self._key = peers.offer(lambda: {"share": self._squares()})
        for item in self._items:
            item.norms = self

    def after_reduction(self, last: bool, was_read: bool) -> None:
        """All ranks call this together. Code that read the last norms will probably read these."""
        self._whole_means, self._norms, self._factor = last, None, None
        if last and was_read:
            self._norms, self.was_read = self._ranks.sum(self._squares()).sqrt(), False

    def norm(self, item: Gradient) -> Tensor | None:
        """None if the shares alone can't tell."""
        if not self._is_in_shares(item):
            return None
        self.was_read = True
        if self._norms is None:
            squares = self._peers.read_shares(self._key, self._ranks.device)
            self._norms = squares.view(self._ranks.size, -1).sum(0).sqrt()
        norm = self._norms[self._indices[item]]
        return (norm if item.edit.scale is None else norm * item.edit.scale.abs()).to(item.slot.dtype, copy=True)

    def scale(self, item: Gradient, factor: Tensor) -> bool:
        """Multiply by a 0-dim tensor, if that can wait. Gradients that share an edit are updated in one launch."""
        if not self._is_in_shares(item) or factor.is_inference():
            return False
        if self._factor is None or self._factor[0] is not factor or self._factor[1] != factor._version:
            self._factor, self._scaled = (factor, factor._version), {}
        if item.edit not in self._scaled:
            scale = factor.detach().to(self._ranks.device, torch.float32, copy=True)
            self._scaled[item.edit] = Edit(scale if item.edit.scale is None else scale * item.edit.scale)
        item.edit = self._scaled[item.edit]
        return True

    def _is_in_shares(self, item: Gradient) -> bool:
        plain = item.edit.limit is None and item.slot.dtype == torch.float32
        return self._whole_means and item.reduced and item.local is None and plain

    @torch.no_grad()
    def _squares(self) -> Tensor:
        """Of this rank's part of each gradient, before its edit."""
        device = self._ranks.device
        nothing = torch.zeros((), device=device)
        norms = [nothing if item.slot.segment is None else _norm(load(item.owned(), device)) for item in self._items]
        return torch.stack([nothing, *norms])[1:].double().square()


def _norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values).float()
