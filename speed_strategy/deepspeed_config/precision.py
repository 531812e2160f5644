"""The sections that choose the precision, and DeepSpeed's rule for the loss scale."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speed_strategy.deepspeed_config.section import Section, Source

MIXED = {"fp16": "16-mixed", "bf16": "bf16-mixed"}
_TRUE = {"fp16": "16-true", "bf16": "bf16-true"}
_AUTOCAST_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_SCALE_KEYS = ("initial_scale_power", "loss_scale_window", "hysteresis")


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


@dataclass(frozen=True)
class Precision:
    source: Source
    # For "fp16" and "bf16", if the config says: whether it is on, and the key that says so.
    stated: dict[str, tuple[bool, str]]
    loss_scale: LossScale | None

    @property
    def wanted(self) -> str | None:
        return next((dtype for dtype, (enabled, _) in self.stated.items() if enabled), None)

    def rules_out(self, dtype: str) -> bool:
        return dtype in self.stated and not self.stated[dtype][0]

    def check(self, precision: str, described: str) -> None:
        """`precision` is the trainer's, by Lightning's name. Only a mixed one has fp32 masters, as DeepSpeed does."""
        for dtype, (enabled, key) in self.stated.items():
            if enabled != (precision == MIXED[dtype]) or precision == _TRUE[dtype]:
                meaning = f"{dtype} mixed precision" if enabled else f"no {dtype}"
                raise self.source.conflict(key, enabled, f"{described}. The key means {meaning}")
        if self.source.has_config and precision in _TRUE.values():
            mixed = precision.replace("true", "mixed")
            self.source.notes.append(f'{precision} has no fp32 masters here, unlike in DeepSpeed. "{mixed}" has')


def read_precision(config: Section) -> Precision:
    fp16, bf16 = config.section("fp16"), config.section("bfloat16" if "bfloat16" in config.values else "bf16")
    fp16.ignore("auto_cast")
    bf16.ignore("immediate_grad_update", "check_grad_overflow", "check_overflow")
    # Configs often repeat these under bf16, where DeepSpeed scales nothing.
    bf16.ignore("auto_cast", "loss_scale", "min_loss_scale", "consecutive_hysteresis", *_SCALE_KEYS)
    fp16.refuse("fp16_master_weights_and_grads")
    bf16.refuse("bf16_master_weights_and_grads", 'The nearest is precision="bf16-true", without the section.')
    bf16.refuse("bf16_optimizer_states", "The nearest is FusedAdamW8bit.")
    stated = {
        dtype: (enabled, section.key("enabled"))
        for dtype, section in (("fp16", fp16), ("bf16", bf16))
        if (enabled := section.flag("enabled")) is not None
    }

    autocast = config.section("torch_autocast")
    if autocast.flag("enabled"):
        autocast.ignore("lower_precision_safe_modules")
        names = [prefix + name for prefix in ("", "torch.") for name in _AUTOCAST_DTYPES]
        name = autocast.need("dtype", autocast.text("dtype", names))
        stated[_AUTOCAST_DTYPES[name.removeprefix("torch.")]] = (True, autocast.key("enabled"))
    else:
        autocast.skip()
    keys = [key for enabled, key in stated.values() if enabled]
    if len(keys) > 1:
        raise config.error(keys[0], f"is true, and so is {keys[1]}, for another type. Keep one.")
    return Precision(config.source, stated, _read_loss_scale(fp16))


def _read_loss_scale(fp16: Section) -> LossScale | None:
    given: dict[str, Any] = {
        "loss_scale": fp16.number("loss_scale"),
        "min_loss_scale": fp16.number("min_loss_scale"),
        "consecutive_hysteresis": fp16.flag("consecutive_hysteresis"),
        **{name: fp16.count(name, least=int(name == "loss_scale_window")) for name in _SCALE_KEYS},
    }
    if (given["initial_scale_power"] or 0) > 127:
        raise fp16.wrong("initial_scale_power", "at most 127")
    return LossScale(**{name: value for name, value in given.items() if value is not None}) if fp16.values else None
