"""The sections that choose the precision."""

from dataclasses import dataclass
from typing import Any

from speed_strategy.deepspeed_config.scaler import LossScale
from speed_strategy.deepspeed_config.section import Section, Source

MIXED = {"fp16": "16-mixed", "bf16": "bf16-mixed"}
_TRUE = {"fp16": "16-true", "bf16": "bf16-true"}
_AUTOCAST_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_SCALE_KEYS = ("initial_scale_power", "loss_scale_window", "hysteresis")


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
