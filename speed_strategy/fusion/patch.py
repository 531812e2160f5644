"""Swaps the forward of one module instance, in a way that copies, pickles and compilers don't see."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from speed_strategy._compat import get_eval_frame_callback, get_tracing_state
from speed_strategy._logging import notice
from speed_strategy.ops.core.tensors import KERNEL_DTYPES, PLAIN_TYPES

_FUSION = "_speed_fusion"


@dataclass(eq=False)
class Claim:
    """An op that a fusion lists, though only a call shows whether it runs. The code that runs it sets `ran`."""

    op: str
    ran: bool = False
    # Whether the module has been called with gradients enabled.
    tried: bool = False
    # Why the module's own code ran instead. It stays None if there was nothing to do, or too little to gain.
    reason: str | None = None
    # The module's name, if a strategy has printed the claim and so owes a correction.
    printed_as: str | None = None

    @property
    def is_idle(self) -> bool:
        return self.tried and not self.ran


@dataclass(frozen=True)
class Fusion:
    """`run` takes the module and then the arguments of its forward."""

    op: str
    run: Callable[..., Any]
    claims: tuple[Claim, ...] = ()


def install(module: nn.Module, fusion: Fusion) -> None:
    vars(module).update(
        {
            _FUSION: fusion,
            "forward": MethodType(_forward_in_place_of(type(module).forward), module),
            # pickle and copy look this up on the instance.
            "__getstate__": MethodType(_plain_state, module),
            "__prepare_scriptable__": MethodType(_unfuse_for_script, module),
        }
    )


def remove(module: nn.Module) -> None:
    _strip(vars(module))


def installed(module: nn.Module) -> Fusion | None:
    return vars(module).get(_FUSION)


def own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def forward_is_replaced(module: nn.Module) -> bool:
    """Whether other code has given this instance a forward of its own."""
    return "forward" in vars(module) and not _is_ours(vars(module)["forward"])


def unobserved(*modules: nn.Module) -> bool:
    """Whether no hook or wrapper would notice what calls of these modules get and give, or that one was left out."""
    for module in modules:
        attributes = module.__dict__
        if (
            attributes["_forward_hooks"]
            or attributes["_forward_pre_hooks"]
            or attributes["_backward_hooks"]
            or attributes["_backward_pre_hooks"]
            or ("forward" in attributes and not _is_ours(attributes["forward"]))
        ):
            return False
    return not (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def is_plain(value: Any) -> bool:
    """Whether a value is an ordinary tensor that there are kernels for."""
    return (
        type(value) in PLAIN_TYPES
        and value.dtype in KERNEL_DTYPES
        and (value.is_cuda or value.is_cpu)
        and value.layout == torch.strided
        and not value.is_nested
    )


@functools.cache
def _forward_in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses more when it sees plain ops, and an exported graph shouldn't need this package.
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None or get_tracing_state():
            return type(self).forward(self, *args, **kwargs)
        fusion = self.__dict__.get(_FUSION)
        if fusion is None or type(self).forward is not original:
            return own_forward(self, *args, **kwargs)
        for claim in fusion.claims if torch.is_grad_enabled() else ():
            # Only now is all known of the last call, since a head's logits are read after it has returned.
            if not claim.ran and claim.tried and claim.reason and claim.printed_as:
                notice(f"not fused after all: {claim.printed_as}: {claim.reason}", once=claim.reason)
                claim.printed_as = None
            claim.tried = True
        return fusion.run(self, *args, **kwargs)

    # torch.compile limits how often it compiles one code object, so the classes must not share this one.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, original)
    forward._speed_fused = forward  # type: ignore[attr-defined]
    return forward


def _is_ours(forward: Any) -> bool:
    # The mark is the function itself, because functools.wraps copies marks onto other people's wrappers.
    return isinstance(forward, MethodType) and getattr(forward, "_speed_fused", None) is forward.__func__


def _plain_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    return _strip(dict(state)) if isinstance(state, dict) else state


def _unfuse_for_script(module: nn.Module) -> Any:
    remove(module)
    return getattr(module, "__prepare_scriptable__", lambda: module)()


def _strip(attributes: dict[str, Any]) -> dict[str, Any]:
    for name in (_FUSION, "__getstate__", "__prepare_scriptable__"):
        attributes.pop(name, None)
    if _is_ours(attributes.get("forward")):
        del attributes["forward"]
    return attributes
