"""A torch optimizer on the fused Adam kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from speed_strategy.ops.adamw import AdamOptions, AdamTensors, adam_step
from speed_strategy.ops.grad_norm import add_up, sum_of_squares
from speed_strategy.ops.master import EXTRA_DTYPES
from speed_strategy.ops.tensors import memory_order

_MOMENTS = ("exp_avg", "exp_avg_sq")
_EXTRA_KEYS = {torch.bfloat16: "master_remainder", torch.float16: "master_weight"}


class FusedAdamW(Optimizer):
    """`torch.optim.AdamW` in two passes over memory, clipping included, with no wait for the GPU.

    bf16 and fp16 parameters get fp32 master weights and moments. A step whose gradients aren't finite is skipped, and
    counted in `skipped_steps`. Gradients are only read: `.grad` is neither clipped nor unscaled.

    Args:
        params, lr, betas, eps, weight_decay, maximize: As for `torch.optim.AdamW`.
        decoupled_weight_decay: If false, decay is added to the gradient, as `torch.optim.Adam` does.
        max_grad_norm: Clip the 2-norm of all gradients together to this, as `clip_grad_norm_` does.
    """

    # GradScaler then sets `grad_scale` and `found_inf` for the length of a step, instead of waiting for the GPU.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        if max_grad_norm is not None and not (isinstance(max_grad_norm, Real) and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm must be a positive number, but is {max_grad_norm!r}. None clips nothing.")
        self.max_grad_norm = max_grad_norm
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            # torch's Adam looks these up in a state dict that it loads.
            "amsgrad": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "fused": None,
        }
        _check_options(defaults)
        super().__init__(params, defaults)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for non-finite gradients. Reading it waits for the GPU."""
        return int(self._skipped)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "max_grad_norm" in param_group:
            raise ValueError(
                "max_grad_norm can't be set for one parameter group: the norm covers all of them. "
                "Pass it to FusedAdamW itself."
            )
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returned, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        work: dict[torch.device, list[tuple[AdamOptions, list[AdamTensors]]]] = defaultdict(list)
        copies: list[tuple[Tensor, Tensor]] = []
        for group in self.param_groups:
            by_device = defaultdict(list)
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    by_device[parameter.device].append(self._entry(parameter, grad, copies))
            for device, entries in by_device.items():
                work[device].append((AdamOptions.from_group(group), entries))
        if not work:
            return

        grads = ([entry.grad for _, entries in groups for entry in entries] for groups in work.values())
        scale, skip = self._scale_and_skip(add_up([sum_of_squares(on_device) for on_device in grads]))
        for device, groups in work.items():
            adam_step(groups, grad_scale=None if scale is None else scale.to(device), skip=skip.to(device))
        for original, copy in copies:
            original.copy_(copy)

    def _scale_and_skip(self, squares: Tensor) -> tuple[Tensor | None, Tensor]:
        skip = ~squares.isfinite()
        # After GradScaler.unscale_ the user may have clamped an overflow away; the scaler still counts on a skip.
        if isinstance(found_inf := getattr(self, "found_inf", None), Tensor):
            skip |= found_inf.to(skip.device).reshape(()) != 0
        self._skipped = skip + (self._skipped if self._skipped.is_cpu else self._skipped.to(skip.device))

        scale = None
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            scale = loss_scale.to(squares).reshape(()).reciprocal()
        if self.max_grad_norm is not None:
            norm = squares.sqrt() if scale is None else squares.sqrt() * scale
            clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
            scale = clip if scale is None else clip * scale
        return None if scale is None else scale.float(), skip.float()

    def _entry(self, parameter: Tensor, grad: Tensor, copies: list[tuple[Tensor, Tensor]]) -> AdamTensors:
        """Gather a parameter's tensors for the kernel. Adds to `copies` any that must be written back afterwards."""
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"FusedAdamW got a sparse gradient for a parameter of shape {tuple(parameter.shape)}. "
                "Make the layer with sparse=False, or give that parameter to torch.optim.SparseAdam."
            )
        dtype, state = parameter.dtype, self.state[parameter]
        extra_key = _EXTRA_KEYS.get(dtype)
        if not (
            state
            and state["exp_avg"].dtype == (torch.float32 if extra_key else dtype)
            and state["step"].device == state["exp_avg"].device == parameter.device
            and (extra_key is None or extra_key in state)
        ):
            # The first step, or the model was moved or cast since the last one.
            state = self.state[parameter] = _state_for(parameter, state)

        tensors = [parameter, grad, state["exp_avg"], state["exp_avg_sq"]]
        if extra_key:
            tensors.append(state[extra_key])
        if dtype.is_complex:
            tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        if not all(map(Tensor.is_contiguous, tensors)):
            order = memory_order(tensors[0])
            views = [tensor.permute(order) for tensor in tensors]
            tensors = [view.contiguous() for view in views]
            pairs = list(zip(views, tensors, strict=True))
            del pairs[1]  # The gradient is only read.
            copies += [(view, copy) for view, copy in pairs if view is not copy]
        tensors.insert(4, state["step"])
        return AdamTensors(*tensors)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class, `torch.optim.AdamW` or `torch.optim.Adam`."""
        # torch's loader would cast fp32 moments and masters to the parameter's dtype, so it is given only the groups.
        # Going through hooks keeps the user's own hooks seeing the whole state, before and after.
        state: dict[Tensor, dict[str, Tensor]] = {}

        def take_state(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in loaded["param_groups"]]
            saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
            if saved_sizes != sizes:
                raise ValueError(
                    f"The state dict has parameter groups of sizes {saved_sizes}, but this optimizer has {sizes}. "
                    "Build the optimizer with the groups that it was saved with."
                )
            for saved, group in zip(groups, self.param_groups, strict=True):
                _check_options(saved)
                for key, parameter in zip(saved["params"], group["params"], strict=True):
                    if loaded["state"].get(key):
                        state[parameter] = _state_for(parameter, loaded["state"][key])
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "_skipped": self._skipped}


def _state_for(parameter: Tensor, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """New state in the parameter's layout and on its device, holding whatever of `saved` applies to it."""
    if saved and not {"step", *_MOMENTS} <= saved.keys():
        raise ValueError(
            f"The state of a parameter has the keys {sorted(saved)}, not Adam's step, exp_avg and exp_avg_sq. "
            "Load a state dict of FusedAdamW, torch.optim.AdamW or torch.optim.Adam."
        )
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    state = {key: torch.zeros_like(parameter, dtype=dtype) for key in _MOMENTS}
    restored = list(_MOMENTS) if saved else []
    if key := _EXTRA_KEYS.get(parameter.dtype):
        # Zeros stand for a master equal to the weight, in both formats: see join_master.
        state[key] = torch.zeros_like(parameter, dtype=EXTRA_DTYPES[parameter.dtype])
        # An extra that has passed through one of torch's optimizers was cast there, and means nothing any more.
        if key in saved and saved[key].dtype == state[key].dtype:
            restored.append(key)
    for key in restored:
        if saved[key].shape != parameter.shape:
            raise ValueError(
                f"The state's {key} has shape {tuple(saved[key].shape)}, but its parameter has shape "
                f"{tuple(parameter.shape)}. Give the optimizer the parameters it was saved with, in the same order."
            )
        state[key].copy_(saved[key].detach())
    step = parameter.new_zeros((), dtype=torch.float32)
    return {"step": step.fill_(saved["step"]) if saved else step, **state}


def _check_options(group: Mapping[str, Any]) -> None:
    def in_range(value: object, limit: float) -> bool:
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        return is_number and 0 <= float(value) < limit  # type: ignore[arg-type]

    for name in ("lr", "eps", "weight_decay"):
        if not in_range(group[name], math.inf):
            raise ValueError(f"{name} must be a finite number of 0 or more, but is {group[name]!r}.")
    betas = group["betas"].tolist() if isinstance(group["betas"], Tensor) else group["betas"]
    if not (isinstance(betas, Collection) and len(betas) == 2 and all(in_range(beta, 1) for beta in betas)):
        raise ValueError(f"betas must be two numbers of at least 0 and below 1, but is {betas!r}.")
    for name in ("amsgrad", "differentiable"):
        if group[name]:
            raise ValueError(f"FusedAdamW doesn't support {name}=True. Use torch.optim.AdamW for that.")
