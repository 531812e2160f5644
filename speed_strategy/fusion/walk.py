"""`fuse`, and what a strategy's options add to it."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import torch
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import patch
from speed_strategy.fusion.activations import Activation, activation_fusion, match_activation
from speed_strategy.fusion.attention import join_projections
from speed_strategy.fusion.blocks import Known, block_fusion
from speed_strategy.fusion.boundaries import find_stacks
from speed_strategy.fusion.experts.matching import experts_fusion
from speed_strategy.fusion.fp8 import check_gpu, convert_layers, with_fp8_mlp
from speed_strategy.fusion.gated_norms import gated_norm_fusion
from speed_strategy.fusion.gates import check_no_gate_is_left, fuse_gates
from speed_strategy.fusion.linears import TRANSPOSED, is_transposed
from speed_strategy.fusion.logits.head import find_heads, head_fusion
from speed_strategy.fusion.norms import Norm, match_norm
from speed_strategy.fusion.probe import NotFusable, is_compiled_function, probing
from speed_strategy.fusion.readers import find_readers
from speed_strategy.fusion.report import FusionReport
from speed_strategy.fusion.residuals import merge_residuals
from speed_strategy.fusion.rewriting import Rewrite
from speed_strategy.fusion.rotary import RotaryMatcher


def fuse(model: nn.Module) -> FusionReport:
    """Run the model's norms, gated MLPs, rotary embeddings and loss on fused kernels. It changes the model in place.

    A module is fused only if a probe confirms what it computes. Parameters, state-dict keys and hooks stay as they
    are, and copies and pickles are of the plain model. The report's `undo` reverses the call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse needs a torch.nn.Module, but got {type(model).__name__}.")
    return _fuse(model, FusionReport(), keeps_weights=False)


def fuse_for(model: nn.Module, config: SpeedConfig, device: torch.device, mixed: bool) -> FusionReport:
    """Apply a strategy's options `fuse` and `fp8`. `mixed` says that the model will run under autocast."""
    report = FusionReport()
    if config.fp8:
        check_gpu(device)
        convert_layers(model, report, keeps_weights=config.stage != 3)
    if config.fuse:
        _fuse(model, report, keeps_weights=mixed and config.param_dtype != "fp32")
    for name, claims in report._claims.items():
        for claim in claims:
            claim.printed_as = name or "the model"
    return report


def _fuse(model: nn.Module, report: FusionReport, keeps_weights: bool) -> FusionReport:
    modules = {name: m for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
    with probing():
        matcher, in_fp8 = _Matcher(model, modules, report, keeps_weights), set(report.fp8)
        for name, module in modules.items():
            if name in in_fp8:
                continue
            with _noting_refusal(name, report):
                if (fusion := patch.installed(module) or matcher.fusion_for(name, module)) is None:
                    continue
                if patch.installed(module) is None:
                    if patch.forward_is_replaced(module):
                        raise NotFusable("other code has replaced its forward")
                    patch.install(module, fusion)
                    report._patched.append(module)
                report._fused[name], report._claims[name] = fusion.op, fusion.claims
    return report


class _Matcher:
    """Finds each module's fusion. It notes in the report what it has to leave of a module that it fuses in part."""

    def __init__(
        self, model: nn.Module, modules: dict[str, nn.Module], report: FusionReport, keeps_weights: bool
    ) -> None:
        self._report, self._rotary = report, RotaryMatcher()
        self._heads, self._stacks = find_heads(model), dict(find_stacks(model))
        self._gated_norms: dict[nn.Module, patch.Fusion] = {}
        activations: dict[nn.Module, Activation] = {}
        norms: dict[nn.Module, Norm] = {}
        for name, module in modules.items():
            with _noting_refusal(name, report):
                if (fusion := gated_norm_fusion(module)) is not None:
                    self._gated_norms[module] = fusion
                elif (norm := match_norm(module)) is not None:
                    norms[module] = norm
                elif (activation := match_activation(module)) is not None:
                    activations[module] = activation
        places = [(parent, name, child) for parent in modules.values() for name, child in parent._modules.items()]
        parents = Counter(child for _, _, child in places)
        for parent, name, child in places:
            if child in norms and parents[child] == 1:
                norms[child].readers = find_readers(parent, name)
        self._known = Known(activations, norms, keeps_weights)

    def fusion_for(self, name: str, module: nn.Module) -> patch.Fusion | None:
        known = self._known
        if module in self._gated_norms:
            return self._gated_norms[module]
        if module in known.norms:
            return known.norms[module].fusion()
        if module in known.activations:
            return activation_fusion(known.activations[module])
        if module in self._heads:
            return head_fusion(module)
        if is_transposed(module):
            return TRANSPOSED if known.keeps_weights else None
        if (fusion := experts_fusion(module)) is not None:
            return fusion
        if _has_stacked_experts(module):
            self._report._skipped[name] = "its experts aren't gated MLPs that take tokens, choices and weights"
        forward = inspect.unwrap(type(module).forward)
        if not isinstance(forward, FunctionType) or is_compiled_function(type(module).forward):
            return None
        fusion = self._in_its_forward(name, Rewrite(module, forward))
        with _noting_refusal(name, self._report):
            check_no_gate_is_left(module, fusion)
        return fusion and with_fp8_mlp(fusion, module, known.activations)

    def _in_its_forward(self, name: str, rewrite: Rewrite) -> patch.Fusion | None:
        known, module, rotators = self._known, rewrite.module, {}
        with _noting_refusal(name, self._report):
            rotators = self._rotary.fuse(rewrite)
        if not rotators and (fusion := block_fusion(module, known)) is not None:
            return fusion
        fuse_gates(rewrite, known.activations)
        # Both of these regroup the forward's statements, and joining projections gains less.
        if (rotators or not merge_residuals(rewrite, known.norms, self._stacks.get(module))) and known.keeps_weights:
            join_projections(rewrite, rotators)
        return rewrite.fusion()


def _has_stacked_experts(module: nn.Module) -> bool:
    named = re.search("expert|moe", type(module).__name__, re.IGNORECASE)
    return bool(named) and any(param.ndim == 3 for param in module.parameters(recurse=False))


@contextmanager
def _noting_refusal(name: str, report: FusionReport) -> Iterator[None]:
    try:
        yield
    except NotFusable as refusal:
        report._skipped[name] = str(refusal)
