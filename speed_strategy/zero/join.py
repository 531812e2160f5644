"""Lets a rank that has run fewer backward passes than others contribute zero to the rest."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.zero.comm.control import SyncPoint, UnevenPasses, out_of_step
from speed_strategy.zero.grads.lazy_grad import LazyGrad

if TYPE_CHECKING:
    from speed_strategy.zero.engine import Engine

_ABSENT, _ENGINES, _USERS = range(3)


def await_gradients(engine: "Engine", point: SyncPoint, optimizer: Optimizer | None, has_loss: bool = True) -> bool:
    """Take part in the passes that only other ranks run. Returns whether any rank `has_loss`."""
    index = next((index for index, known in enumerate(engine.optimizers) if known is optimizer), -1)
    joined = False
    while True:
        facts = [index, -index, has_loss, joined, engine.accumulating]
        try:
            highest, negated_lowest, any_loss, any_joined, accumulating = engine.agree(point, facts)
            break
        except UnevenPasses as uneven:
            last = uneven.last
        copy_gradients(engine, joined := True)
        ran_own = engine.has_run_own_pass
        with engine.backward([], last):
            pass
        engine.has_run_own_pass = ran_own
    if highest != -negated_lowest:
        raise out_of_step(f"at optimizer {-negated_lowest}", f"at optimizer {highest}")
    if any_joined:
        copy_gradients(engine, joined)
    if point in (SyncPoint.BEFORE_STEP, SyncPoint.LAST_PASS_DONE):
        engine.has_run_own_pass = False
    if accumulating and optimizer is not None and engine.shards(optimizer):
        # No rank has run the pass that reduces, and each would step its share with its own sum.
        with engine.backward([], last=True):
            pass
    return bool(any_loss)


@torch.no_grad()
def copy_gradients(engine: "Engine", joined: bool) -> None:
    """Give the ranks that have `joined` others' passes the gradients of a rank that runs its own. All call this.

    The code of a rank that joins has run ahead: it may have clipped too early, or found no gradient to clip.
    """
    ranks, partition = engine.ranks, engine.partition
    params = [info.param for bucket in partition.buckets for info in bucket.infos] + [*partition.plan.sparse.values()]
    kinds = [_kind(param.grad) for param in params]
    used = joined and any(item.was_used for bucket in partition.buckets for item in bucket.gradients.items)
    facts = [engine.accumulating, used, -1 if joined else ranks.world_rank, *kinds, *(-kind for kind in kinds)]
    accumulating, any_used, source, *agreed = ranks.host_max(facts)
    if accumulating and any_used:
        raise RuntimeError(
            "A rank has left out the backward pass that reduces, and has then used .grad, which held only its own sum "
            "of micro-batches. Clip with self.clip_gradients, and use .grad in on_before_optimizer_step."
        )
    if accumulating:  # Each rank's gradients are its own.
        return
    mispaired = False
    for param, highest, negated_lowest in zip(params, agreed, agreed[len(params) :], strict=False):
        if highest == _USERS or highest != -negated_lowest:
            mine = param.grad if ranks.world_rank == source else None
            grad = ranks.host_broadcast(None if mine is None else mine.cpu(), source)
            if joined:
                mispaired |= engine.has_run_own_pass and _is_zero(grad) and not _is_zero(param.grad)
                param.grad = None if grad is None else grad.to(param.device)
    if ranks.host_max([mispaired]) == [True]:
        raise RuntimeError(
            "The ranks are out of step: one has zeroed its gradients between two backward passes of a step, and "
            "another has left out one of them, so it is unknown which. Zero the gradients before the step's first "
            "pass, or run the missing pass on loss * 0."
        )


def _is_zero(grad: Tensor | None) -> bool:
    return grad is None or not (grad.coalesce().values() if grad.is_sparse else grad).any()


def _kind(grad: Tensor | None) -> int:
    if grad is None:
        return _ABSENT
    return _ENGINES if isinstance(grad, LazyGrad) and not grad.scaled else _USERS
