"""Steps an optimizer that keeps full gradients and full state on every rank, unless the gradients aren't finite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from speed_strategy.ops.optim.grad_norm import sum_of_squares
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.grads.lazy_grad import full_grad
from speed_strategy.zero.interrupts import run_users
from speed_strategy.zero.optim.skips import SkipMonitor
from speed_strategy.zero.plan import parameters_of


class _NotFinite(Exception):
    """Leaves an optimizer's own step from inside its closure."""


@dataclass
class Replicated:
    ranks: ProcessGroups
    skips: SkipMonitor

    def step(
        self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[..., Any] | None = None, **kwargs: Any
    ) -> Any:
        if closure is None:
            return step(**kwargs) if self.finite(optimizer) else None
        losses: list[Any] = []

        def checked(**options: Any) -> Any:
            loss = run_users(closure, **options)
            # Later calls are a line search's trials, which may overshoot.
            if not losses:
                losses.append(loss)
                if not self.finite(optimizer):
                    raise _NotFinite
            losses.append(self._mean(loss))
            return losses[-1]

        try:
            result = step(closure=checked, **kwargs)
        except _NotFinite:
            return losses[0]
        return losses[0] if losses and result is losses[1] else result

    def _mean(self, loss: Any) -> Any:
        """The mean loss, which goes with the reduced gradients. Otherwise the ranks' line searches would diverge."""
        if self.ranks.world == 1:
            return loss
        known = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
        value = 0.0 if not known else loss.detach().reshape(()) if isinstance(loss, Tensor) else loss
        mine = torch.zeros((), dtype=torch.float64, device=self.ranks.device) + value
        mean = self.ranks.sum(mine, everywhere=True) / self.ranks.world
        if not known:
            return loss
        if not isinstance(loss, Tensor):
            return mean.item()
        mean = mean.to(loss).reshape(loss.shape)
        return mean + (loss - value).nan_to_num() if loss.requires_grad else mean

    @torch.no_grad()
    def finite(self, optimizer: Optimizer) -> bool:
        """Whether the gradients are finite on all ranks. Those of parameters outside the model may differ by rank."""
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        grads = [grad for grad in map(full_grad, parameters_of(optimizer)) if grad is not None]
        grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        for device in {grad.device for grad in grads}:
            total += sum_of_squares([grad for grad in grads if grad.device == device]).to(total.device)
        skipped = ~self.ranks.sum(total, everywhere=True).isfinite()
        self.skips.record(optimizer, skipped, scaled=hasattr(optimizer, "found_inf"))
        self.skips.flush()
        return not skipped
