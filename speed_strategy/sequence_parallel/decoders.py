"""Finds a model's decoders, and has them split their passes for the length of a run."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from speed_strategy._compat import guard_hooks
from speed_strategy._logging import notice
from speed_strategy._transformers_compat import own_loss_function
from speed_strategy.overrides import overriding
from speed_strategy.sequence_parallel.attention import exchanging_heads
from speed_strategy.sequence_parallel.loss import SharedLoss
from speed_strategy.sequence_parallel.probe import probe
from speed_strategy.sequence_parallel.split import Unsplittable
from speed_strategy.sequence_parallel.stack import Stack
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.sequence_group import SequenceGroup


class SequenceParallel:
    """All ranks make it together, once the model can run. `undo` leaves an ordinary model."""

    def __init__(self, model: nn.Module, ranks: ProcessGroups, size: int, autocast_dtype: torch.dtype | None) -> None:
        self._size, self._split = size, list[str]()
        if not (decoders := [*_find_decoders(model)] if "transformers" in sys.modules else []):
            raise self._refusal(type(model).__name__, "it holds no decoder of the transformers library")
        group, refusals = SequenceGroup(ranks, size), []
        with ExitStack() as changes:
            changes.enter_context(exchanging_heads())
            for name, decoder, blocks in decoders:
                stack = Stack(
                    f"{name} ({type(decoder).__name__})" if name else type(decoder).__name__, decoder, blocks, group
                )
                try:
                    with torch.autocast(ranks.device.type, autocast_dtype, autocast_dtype is not None):
                        probe(stack, ranks.device)
                except Unsplittable as reason:
                    refusals.append(self._refusal(stack.name, str(reason)))
                    # A frozen model, such as a teacher, keeps no activations.
                    if any(param.requires_grad for param in decoder.parameters()):
                        raise refusals[-1] from reason
                    notice(f"each rank runs the frozen {stack.name} on whole sequences: {reason}")
                    continue
                changes.enter_context(stack.hooked())
                for owner in _with_causal_loss(model, decoder):
                    loss = SharedLoss(owner.loss_function, stack)
                    changes.enter_context(overriding(owner, **own_loss_function(loss)))
                self._split.append(stack.name)
            if not self._split:
                raise refusals[0]
            changes.callback(guard_hooks())
            self._changes = changes.pop_all()

    def _refusal(self, name: str, reason: str) -> Unsplittable:
        return Unsplittable(
            f"sequence_parallel={self._size} can't split {name}: {reason}. Remove sequence_parallel, and save memory "
            "with activation_checkpointing."
        )

    def describe(self) -> str:
        return f"each sequence is split over {self._size} ranks in {' and '.join(self._split)}"

    def undo(self) -> None:
        self._changes.close()


def _find_decoders(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """The innermost models of transformers that take tokens, each with its blocks."""
    from transformers import PreTrainedModel

    def takes_tokens(module: nn.Module) -> bool:
        return isinstance(module, PreTrainedModel) and "input_ids" in inspect.signature(type(module).forward).parameters

    for name, module in model.named_modules():
        if takes_tokens(module) and sum(map(takes_tokens, module.modules())) == 1:
            yield name, module, [*_blocks_of(module)]


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (block for block in child if block._modules and not isinstance(block, nn.ModuleList))
        else:
            yield from _blocks_of(child)


def _with_causal_loss(model: nn.Module, decoder: nn.Module) -> Iterator[Any]:
    """The models around this decoder that compute the usual loss."""
    from transformers import GenerationMixin, PreTrainedModel
    from transformers.loss.loss_utils import LOSS_MAPPING

    for module in model.modules():
        is_causal = isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)
        if is_causal and decoder in module.modules() and module.loss_function is LOSS_MAPPING["ForCausalLM"]:
            yield module
