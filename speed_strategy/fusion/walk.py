"""`fuse`, and what a strategy's options add to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from speed_strategy.config import SpeedConfig
from speed_strategy.fusion import patch
from speed_strategy.fusion.activations import Activation, activation_fusion, match_activation
from speed_strategy.fusion.attention import attention_fusion
from speed_strategy.fusion.blocks import Known, block_fusion
from speed_strategy.fusion.boundaries import Stack, find_stacks
from speed_strategy.fusion.experts.matching import experts_fusion
from speed_strategy.fusion.fp8 import check_gpu, convert_layers, with_fp8_mlp
from speed_strategy.fusion.linears import TRANSPOSED, is_transposed
from speed_strategy.fusion.logits.head import find_heads, head_fusion
from speed_strategy.fusion.norms import Norm, match_norm
from speed_strategy.fusion.probe import NotFusable, probing
from speed_strategy.fusion.readers import find_readers
from speed_strategy.fusion.report import FusionReport
from speed_strategy.fusion.residuals import residual_fusion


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
    return _fuse(model, report, keeps_weights=mixed and config.param_dtype != "fp32") if config.fuse else report


def _fuse(model: nn.Module, report: FusionReport, keeps_weights: bool) -> FusionReport:
    modules = {name: m for name, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
    with probing():
        known, heads = _confirm_leaves(modules, report, keeps_weights), find_heads(model)
        stacks = dict(find_stacks(model))
        in_fp8 = set(report.fp8)
        for name, module in modules.items():
            if name in in_fp8:
                continue
            with _noting_refusal(name, report):
                if (fusion := patch.installed(module) or _fusion_for(module, known, heads, stacks.get(module))) is None:
                    continue
                if patch.installed(module) is None:
                    if patch.forward_is_replaced(module):
                        raise NotFusable("other code has replaced its forward")
                    patch.install(module, fusion)
                    report._patched.append(module)
                report.fused[name] = fusion.op
    return report


def _confirm_leaves(modules: dict[str, nn.Module], report: FusionReport, keeps_weights: bool) -> Known:
    activations: dict[nn.Module, Activation] = {}
    norms: dict[nn.Module, Norm] = {}
    for name, module in modules.items():
        with _noting_refusal(name, report):
            if (norm := match_norm(module)) is not None:
                norms[module] = norm
            elif (activation := match_activation(module)) is not None:
                activations[module] = activation
    places = [(parent, name, child) for parent in modules.values() for name, child in parent._modules.items()]
    parents = Counter(child for _, _, child in places)
    for parent, name, child in places:
        if child in norms and parents[child] == 1:
            norms[child].readers = find_readers(parent, name)
    return Known(activations, norms, keeps_weights)


def _fusion_for(module: nn.Module, known: Known, heads: set[nn.Module], stack: Stack | None) -> patch.Fusion | None:
    if module in known.norms:
        return known.norms[module].fusion()
    if module in known.activations:
        return activation_fusion(known.activations[module])
    if module in heads:
        return head_fusion(module)
    if is_transposed(module):
        return TRANSPOSED if known.keeps_weights else None
    if (fusion := experts_fusion(module)) is not None:
        return fusion
    # A module has one fusion. Joining its projections gains the least, so alone it comes last.
    fusion = (
        attention_fusion(module, known.keeps_weights, only_with_rotation=True)
        or block_fusion(module, known)
        or residual_fusion(module, known.norms, stack)
        or attention_fusion(module, known.keeps_weights)
    )
    return fusion and with_fp8_mlp(fusion, module, known.activations)


@contextmanager
def _noting_refusal(name: str, report: FusionReport) -> Iterator[None]:
    try:
        yield
    except NotFusable as refusal:
        report.skipped[name] = str(refusal)
