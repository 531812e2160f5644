"""DeepSpeed's rule for the loss scale."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The keys of the section `fp16`. A `loss_scale` above 0 is a fixed one."""

    loss_scale: float = 0
    initial_scale_power: int = 16
    loss_scale_window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: float = 1


class GradScaler(torch.amp.GradScaler):
    """It keeps torch's name because Composer's checkpoints store the scale under the class's name."""

    def __init__(self, device: str, rule: LossScale) -> None:
        start = rule.loss_scale or 2.0**rule.initial_scale_power
        super().__init__(device, init_scale=start, growth_interval=rule.loss_scale_window)
        self._rule = rule
        # The overflows that have been let pass without lowering the scale.
        self._excused = torch.zeros((), dtype=torch.int32)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled or new_scale is not None:
            super().update(new_scale)
            return
        scale, clean_steps = self._check_scale_growth_tracker("update")
        states = self._per_optimizer_states.values()
        found = [each.to(scale.device).reshape(()) for s in states for each in s["found_inf_per_device"].values()]
        if not self._rule.loss_scale:
            self._adjust(scale, clean_steps, torch.stack(found).sum() > 0)
        self._per_optimizer_states.clear()

    def _adjust(self, scale: Tensor, clean_steps: Tensor, overflow: Tensor) -> None:
        """All on the device, so that the host doesn't wait for the step."""
        rule, excused = self._rule, self._excused.to(scale.device)
        lowers = overflow & (excused >= rule.hysteresis - 1)
        raises = ~overflow & (clean_steps > 0) & (clean_steps % rule.loss_scale_window == 0) & (scale * 2).isfinite()
        scale.copy_(torch.where(lowers, (scale / 2).clamp(min=rule.min_loss_scale), scale * (1 + raises)))
        forgets = ~overflow if rule.consecutive_hysteresis else raises
        self._excused = (excused + (overflow & ~lowers)) * ~forgets
        clean_steps.copy_((clean_steps + 1) * ~overflow)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"excused_overflows": int(self._excused)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._rule.loss_scale:
            super().load_state_dict(state_dict)
            self._excused = torch.tensor(state_dict.get("excused_overflows", 0), dtype=torch.int32)
