"""Brings a rank's gradients in line when it joins backward passes that only other ranks run. See `Engine.join`."""

import torch
from torch import Tensor

from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.grads.lazy_grad import LazyGrad
from speed_strategy.zero.partition import Partition

# What `.grad` holds: nothing, the engine's sharded gradient, or values that user code has made or changed.
_ABSENT, _ENGINES, _USERS = range(3)


@torch.no_grad()
def copy_gradients(
    partition: Partition, ranks: ProcessGroups, *, joined: bool, accumulating: bool, has_run_own_pass: bool
) -> None:
    """Give the ranks that have `joined` others' passes the gradients of a rank that runs its own. All call this.

    The code of a rank that joins has run ahead: it may have clipped too early, or found no gradient to clip.
    """
    params = [info.param for bucket in partition.buckets for info in bucket.infos] + [*partition.plan.sparse.values()]
    kinds = [_kind(param.grad) for param in params]
    used = joined and any(item.was_used for bucket in partition.buckets for item in bucket.gradients.items)
    facts = [accumulating, used, -1 if joined else ranks.world_rank, *kinds, *(-kind for kind in kinds)]
    any_accumulates, any_used, source, *agreed = ranks.host_max(facts)
    if any_accumulates and any_used:
        raise RuntimeError(
            "A rank has left out the backward pass that reduces, and has then used .grad, which held only its own sum "
            "of micro-batches. Clip with self.clip_gradients, and use .grad in on_before_optimizer_step."
        )
    if any_accumulates:  # Each rank's gradients are its own.
        return
    mispaired = False
    for param, highest, negated_lowest in zip(params, agreed, agreed[len(params) :], strict=False):
        if highest == _USERS or highest != -negated_lowest:
            mine = param.grad if ranks.world_rank == source else None
            grad = ranks.host_broadcast(None if mine is None else mine.cpu(), source)
            if joined:
                mispaired |= has_run_own_pass and _is_zero(grad) and not _is_zero(param.grad)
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
