"""Runs the user's step on three short samples, first in a row each and then packed, and compares the two.

Each layer's result is replaced by noise, the same for a token in both passes. So every layer is compared on equal
inputs, rounding doesn't add up over the layers, and a weight that starts at zero hides nothing from later ones.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from speed_strategy.data.packing.in_hand import ATTENTION, CROSS_ENTROPY, Rows, in_hand, replacing
from speed_strategy.data.packing.layout import Layout, PaddedBatch, Targets
from speed_strategy.data.packing.traces import Writes, leaving_no_trace
from speed_strategy.ops.core.autocast import is_linear_layer

# Gives the loss of a batch that is on the host.
Step = Callable[[Any], Any]

_SAMPLES, _LENGTH = 3, 7
# Of a token's norm. A leak or a wrong position changes the whole of it.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 5e-2
_LOSS_TOLERANCE, _LOSS_TOLERANCE_IN_16_BITS = 1e-4, 2e-3
# From the least change to the most.
_CANDIDATES = (
    Targets(shifted=True),
    Targets(shifted=True, in_masks=True),
    Targets(in_cross_entropy=True),
    Targets(shifted=True, in_cross_entropy=True),
    Targets(shifted=True, in_masks=True, in_cross_entropy=True),
)
_OTHER_LOSS = (
    "the step's loss on packed rows is not that of the same samples in a row each. It has to be a sum or a mean over "
    "tokens, and not over rows, that is made by F.cross_entropy or leaves out what the batch's labels or mask hide"
)
WAY_OUT = "Use TokenBudget instead, which gives each sample a row of its own."


def rehearse(
    model: nn.Module, step: Step, batch: PaddedBatch, row_length: int, device: torch.device
) -> tuple[nn.Module, Step]:
    """`model` with any other that the step runs, such as a teacher, and a `step` that changes no parameter."""
    called: dict[nn.Module, None] = {}
    padded, writes = _Trial(model, step, batch, row_length, device).padded(), Writes(model)
    note = register_module_forward_pre_hook(lambda module, _: called.setdefault(module))
    # If the step fails, `probe` says so.
    with note, suppress(Exception), leaving_no_trace(model, device), writes.undone(), writes:
        step(padded)
    own = set(model.modules())
    others = nn.ModuleList(each for each in called if each not in own and [*each.parameters()])
    return nn.ModuleDict({"model": model, "others": others}) if others else model, writes.undone()(step)


def probe(
    model: nn.Module,
    step: Step,
    batch: PaddedBatch,
    row_length: int,
    device: torch.device,
    of_all_ranks: Callable[[Any], list[Any]],
) -> tuple[Targets, bool]:
    """What gives each sample the loss that it has alone, and whether torch's attention must be replaced for that.

    It raises on all ranks if nothing does on some.
    """
    trial = _Trial(model, step, batch, row_length, device)

    def attempt(run: Callable[..., str | None], *args: Any) -> str | None:
        try:
            with leaving_no_trace(model, device):
                problem = run(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            causes.append(error)
            problem = f"the step fails on a trial batch of {_SAMPLES} short samples, with {error!r}"
        return next(filter(None, of_all_ranks(problem)), None)

    causes: list[Exception] = []
    if (problem := attempt(trial.run_alone)) is None:
        for in_attention in (False, True):
            if (problem := attempt(trial.run_packed, Targets(), in_attention)) is None:
                return Targets(), in_attention
            if problem == _OTHER_LOSS:
                for targets in _CANDIDATES:
                    if attempt(trial.run_packed, targets, in_attention) is None:
                        return targets, in_attention
                break
    raise ValueError(f"Packing can't train this model as it is: {problem}. {WAY_OUT}") from next(iter(causes), None)


class _Trial:
    def __init__(self, model: nn.Module, step: Step, batch: PaddedBatch, row_length: int, device: torch.device) -> None:
        self._model, self._step, self._batch, self._device = model, step, batch, device
        length = min(_LENGTH, max((row_length - 1) // 2, 2))
        counts = np.full(_SAMPLES, length)
        self._alone = Layout.of(counts, np.arange(_SAMPLES), length)
        self._packed = Layout.of(counts, np.array([0, 0, 1]), 2 * length + 1)
        # The ends of the longest samples, since a prompt may have no labels.
        chosen = np.resize((-batch.counts).argsort(kind="stable")[: np.count_nonzero(batch.counts)], _SAMPLES)
        back = np.arange(-length, 0) - np.arange(_SAMPLES)[:, None]
        self._sources = batch.starts[chosen, None] + back % batch.counts[chosen, None]
        self._names = {module: f"{name} ({type(module).__name__})" for name, module in model.named_modules()}
        # By module, call and side: what the pass with a row for each sample had, and what then took its place.
        self._seen: dict[tuple[nn.Module, int, str], Tensor] = {}
        self._noise: dict[tuple[nn.Module, int, str], Tensor] = {}
        self._loss = torch.zeros(())
        self._is_narrow = False

    def padded(self) -> Any:
        return self._batch.gathered(self._sources, self._alone, Targets(), all_count=True)

    def run_alone(self) -> str | None:
        self._run(self._alone, None)
        if not self._noise:
            return "none of its layers returns [rows, tokens, width], so there is nothing to tell whether samples mix"
        # Large logits, and larger ones for the token that has no next, so that a wrong target shows in 16 bits too.
        last = next(reversed(self._noise.values())).mul_(4)
        last[:, -1] *= 4
        self._seen.clear()
        self._loss = self._run(self._alone, None)[0]
        if differs := self._run(self._alone, None)[1]:
            return f"{differs} is random even in evaluation mode, so nothing can show that samples stay apart"
        is_telling = self._loss.isfinite() and self._loss != 0
        return None if is_telling else f"the step's loss on a trial batch is {float(self._loss)}"

    def run_packed(self, targets: Targets, in_attention: bool) -> str | None:
        with replacing(CROSS_ENTROPY), replacing(ATTENTION) if in_attention else nullcontext():
            loss, differs = self._run(self._packed, targets)
        if differs:
            return (
                f"{differs} is not the same for a sample in a packed row as alone. What leads to it mixes tokens other "
                "than by F.scaled_dot_product_attention or transformers' attention, or counts positions along the row"
            )
        tolerance = max(_LOSS_TOLERANCE_IN_16_BITS if self._is_narrow else _LOSS_TOLERANCE, torch.finfo(loss.dtype).eps)
        return None if torch.isclose(loss, self._loss, rtol=tolerance, atol=0) else _OTHER_LOSS

    def _run(self, layout: Layout, targets: Targets | None) -> tuple[Tensor, str | None]:
        """The loss, and the first tensor that is not as it was before."""
        sources = self._sources[layout.segments, layout.positions]
        batch = self._batch.gathered(sources, layout, targets or Targets(), all_count=True)
        self._layout, self._calls, self._has_multiplied = layout, Counter[tuple[nn.Module, str]](), False
        self._differences: list[tuple[str, Tensor, bool]] = []
        with ExitStack() as stack:
            for module in self._model.modules():
                if module._parameters or module._buffers:
                    stack.enter_context(module.register_forward_pre_hook(self._before))
                    stack.enter_context(module.register_forward_hook(self._after))
            stack.callback(setattr, in_hand, "rows", None)
            in_hand.rows = None if targets is None else Rows(layout, targets, self._batch.has_positions, self._device)
            loss = self._step(batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"It gives {loss!r} as its loss.")
        rounded = _TOLERANCE_IN_16_BITS if self._is_narrow else _TOLERANCE
        differing = (name for name, size, late in self._differences if not size <= (rounded if late else _TOLERANCE))
        return loss.mean().cpu(), next(differing, None)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            self._compare(module, "input", args[0])

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(module, nn.Embedding) or not module._parameters:
            return None
        self._has_multiplied |= is_linear_layer(module) or isinstance(module, nn.Linear) or bool(module._modules)
        if (found := self._compare(module, "output", output)) is None:
            return None
        key, (rows, columns), (samples, positions) = found
        if self._layout is self._alone and key not in self._noise:
            self._noise[key] = torch.randn_like(self._seen[key])
        output = output.clone()
        noise = self._noise[key][samples, positions]
        self._by_row(output)[rows, columns] = noise.to(output.dtype)  # type: ignore[index]
        return output

    def _by_row(self, value: Any) -> Tensor | None:
        if not isinstance(value, Tensor) or value.ndim != 3 or not value.is_floating_point():
            return None
        rows, width = self._layout.segments.shape
        views = (value, value.transpose(0, 1))
        return next((view for view in views if view.shape[:2] in ((rows, width), (rows, width - 1))), None)

    def _compare(self, module: nn.Module, side: str, value: Any) -> Any:
        """Returns the tensor's key, and the places of the tokens that both passes have, in this one and alone."""
        if (tensor := self._by_row(value)) is None:
            return None
        self._calls[module, side] += 1
        key = module, self._calls[module, side], side
        self._is_narrow |= tensor.itemsize < 4
        if self._layout is self._alone and key not in self._seen:
            self._seen[key] = tensor.to(torch.float32, copy=True)
        if (before := self._seen.get(key)) is None:
            return None
        segments, positions = (each[:, : tensor.shape[1]] for each in (self._layout.segments, self._layout.positions))
        places = ((segments >= 0) & (positions < before.shape[1])).nonzero()
        here, there = (
            tuple(torch.from_numpy(each).to(tensor.device) for each in pair)
            for pair in (places, (segments[places], positions[places]))
        )
        # A linear layer mixes no tokens, and in 8 bits it may round them by the whole batch's scale.
        if side == "input" or not isinstance(module, nn.Linear):
            ours, theirs = tensor[here].float().nan_to_num(0, 0, 0), before[there].nan_to_num(0, 0, 0)
            size = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-20)).max()
            self._differences.append((f"the {side} of {self._names[module]}", size, self._has_multiplied))
        return key, here, there
