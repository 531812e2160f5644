"""What the torch optimizers on the fused kernels have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from speed_strategy.ops.core.tensors import memory_order
from speed_strategy.ops.optim.grad_norm import add_up, sum_of_squares
from speed_strategy.ops.optim.rule import REMAINDER_KEYS, Moment, Rule
from speed_strategy.ops.optim.update import Entry, update

Groups = Sequence[tuple[Rule, Sequence[Entry]]]

_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value")


class FusedOptimizer(Optimizer):
    """Steps in two passes over memory, clipping included, with no wait for the GPU.

    bf16 and fp16 parameters get fp32 master weights and state. A step whose gradients aren't finite is skipped, and
    counted in `skipped_steps`. Gradients are only read: `.grad` is neither clipped nor unscaled.
    """

    # GradScaler then sets `grad_scale` and `found_inf` for the length of a step, instead of waiting for the GPU.
    _step_supports_amp_scaling = True
    # Options of torch's optimizers that the kernel lacks, and the class that has them.
    _unsupported: tuple[str, ...] = ()
    _torch_class = ""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], max_grad_norm: float | None) -> None:
        if max_grad_norm is not None and not (isinstance(max_grad_norm, Real) and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm must be a positive number, but is {max_grad_norm!r}. None clips nothing.")
        self.max_grad_norm = max_grad_norm
        self._skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self._check_options(defaults)
        super().__init__(params, defaults)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for non-finite gradients. Reading it waits for the GPU."""
        return int(self._skipped)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "max_grad_norm" in param_group:
            raise ValueError(
                "max_grad_norm can't be set for one parameter group: the norm covers all of them. "
                f"Pass it to {type(self).__name__} itself."
            )
        self._check_options(self.defaults | param_group)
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
        work: dict[torch.device, list[tuple[Rule, list[Entry]]]] = defaultdict(list)
        copies: list[tuple[Tensor, Tensor]] = []
        for group in self.param_groups:
            rule, by_device = self._rule(group), defaultdict(list)
            arrays = {dtype: rule.arrays(dtype, masters=True) for dtype in {p.dtype for p in group["params"]}}
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    entry = self._entry(parameter, grad, rule, arrays[parameter.dtype], copies)
                    by_device[parameter.device].append(entry)
            for device, entries in by_device.items():
                work[device].append((rule, entries))
        if not work:
            return

        grads = ([entry.grad for _, entries in groups for entry in entries] for groups in work.values())
        scale, skip = self._scale_and_skip(add_up([sum_of_squares(on_device) for on_device in grads]))
        for device, groups in work.items():
            self._launch(groups, None if scale is None else scale.to(device), skip.to(device))
        for original, copy in copies:
            original.copy_(copy)

    def _launch(self, groups: Groups, scale: Tensor | None, skip: Tensor) -> None:
        update(groups, grad_scale=scale, skip=skip)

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

    def _entry(
        self, parameter: Tensor, grad: Tensor, rule: Rule, arrays: Sequence[Moment], copies: list[tuple[Tensor, Tensor]]
    ) -> Entry:
        """Gather a parameter's tensors for the kernel. Adds to `copies` any that must be written back afterwards."""
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{type(self).__name__} got a sparse gradient for a parameter of shape {tuple(parameter.shape)}. "
                "Make the layer with sparse=False, or give that parameter to one of torch's optimizers that take "
                "them, such as SparseAdam."
            )
        state, device = self.state.get(parameter, {}), parameter.device
        if not _fits(state, arrays, device):
            # The first step, or the model was moved or cast since the last one.
            state = self.state[parameter] = _state_for(parameter, rule, state)

        names = [array.name for array in arrays if array.block == 1]
        tensors = [grad, parameter, *(state[name] for name in names)]
        if parameter.dtype.is_complex:
            tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        if not all(map(Tensor.is_contiguous, tensors)):
            # The state's order, in which its blocks were made. The parameter's may have changed since.
            order = memory_order(tensors[2 if names else 1])
            views = [tensor.permute(order) for tensor in tensors]
            tensors = [view.contiguous() for view in views]
            copies += [(view, copy) for view, copy in zip(views[1:], tensors[1:], strict=True) if view is not copy]
        state = state | dict(zip(names, tensors[2:], strict=True))
        return Entry(tensors[1], tensors[0], state, tensors[-1] if parameter.dtype in REMAINDER_KEYS else None)

    def _check_options(self, group: Mapping[str, Any]) -> None:
        for name in (name for name in _NUMBERS if name in group):
            if not _in_range(group[name], math.inf):
                raise ValueError(f"{name} must be a finite number of 0 or more, but is {group[name]!r}.")
        betas = group.get("betas", (0, 0))
        betas = betas.tolist() if isinstance(betas, Tensor) else betas
        if not (isinstance(betas, Collection) and len(betas) == 2 and all(_in_range(beta, 1) for beta in betas)):
            raise ValueError(f"betas must be two numbers of at least 0 and below 1, but is {betas!r}.")
        for name in (name for name in self._unsupported if group[name]):
            raise ValueError(
                f"{type(self).__name__} doesn't support {name}={group[name]}. Use {self._torch_class} for that."
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class, or of the torch optimizer that it stands for."""
        # torch's loader would cast fp32 moments and masters to the parameter's dtype, so it is given only the groups.
        # Going through hooks keeps the user's own hooks seeing the full state, before and after.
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
                self._check_options(saved)
                rule = self._rule(saved)
                for key, parameter in zip(saved["params"], group["params"], strict=True):
                    if loaded["state"].get(key):
                        state[parameter] = _state_for(parameter, rule, loaded["state"][key])
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "_skipped": self._skipped}


def _fits(state: Mapping[str, Any], arrays: Sequence[Moment], device: torch.device) -> bool:
    for array in arrays:
        value = state.get(array.name)
        if value is None or value.dtype != array.dtype or value.device != device:
            return False
    return "step" not in state or state["step"].device == device


def _state_for(parameter: Tensor, rule: Rule, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """New state in the parameter's layout and on its device, holding whatever of `saved` applies to it."""
    saved, state = rule.applicable(rule.converted(saved, parameter), parameter.dtype, masters=True), {}
    if "step" in rule.scalars:
        state["step"] = parameter.new_zeros((), dtype=torch.float32).fill_(saved.get("step", 0))
    for array in rule.arrays(parameter.dtype, masters=True):
        name, initial = array.name, array.initial * (1 + 1j) if array.dtype.is_complex else array.initial
        if array.block == 1:
            state[name] = torch.full_like(parameter, initial, dtype=array.dtype)
        else:
            state[name] = parameter.new_full([array.numel(parameter.numel())], initial, dtype=array.dtype)
        if name not in saved:
            continue
        if saved[name].shape != state[name].shape:
            raise ValueError(
                f"The state's {name} has shape {tuple(saved[name].shape)}, but its parameter has shape "
                f"{tuple(parameter.shape)}. Give the optimizer the parameters it was saved with, in the same order."
            )
        state[name].copy_(saved[name].detach())
    return state


def _in_range(value: object, limit: float) -> bool:
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return is_number and 0 <= float(value) < limit  # type: ignore[arg-type]
