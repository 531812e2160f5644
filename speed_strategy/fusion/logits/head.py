"""The linear layer that makes a model's logits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.fusion.logits.lazy import Product, in_function_forward
from speed_strategy.fusion.patch import Claim, Fusion, is_plain, own_forward, unobserved
from speed_strategy.fusion.probe import NotFusable
from speed_strategy.fusion.sizes import pays_against_one_kernel
from speed_strategy.ops.core.autocast import autocast_dtype, is_torchs_linear, operand_copy
from speed_strategy.ops.core.library import has_saved_tensor_hooks, needs_reference


def find_heads(model: nn.Module) -> set[nn.Module]:
    """The layers, outside repeated blocks, with an output for each row of one of the model's embeddings."""
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return {
        module
        for name, module in _outside_lists(model)
        if name == "lm_head" or (isinstance(module, nn.Linear) and module.out_features in vocabularies)
    }


def _outside_lists(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        repeated = any(type(other) is type(child) and other is not child for other in module.children())
        if not isinstance(child, nn.ModuleList) and not (
            isinstance(module, nn.Sequential) and repeated and child._modules
        ):
            yield name, child
            yield from _outside_lists(child)


def head_fusion(module: nn.Module) -> Fusion | None:
    if is_torchs_linear(module):
        head = _Head()
        return Fusion(head.claim.op, head, (head.claim,))
    if any(isinstance(child, nn.Linear) for child in module.modules() if child is not module):
        return None
    raise NotFusable(f"the head is a {type(module).__name__}, not a plain nn.Linear")


class _Head:
    def __init__(self) -> None:
        # The modes in which logits have been read: whether grad was enabled, and whether the module was training.
        # Validation often reads them where training doesn't, not even in a reference pass under no_grad.
        # With each is whether their softmax has been read too.
        self._read: dict[tuple[bool, bool], bool] = {}
        self.claim = Claim("linear_cross_entropy", reason="it is hooked, or gets no ordinary tensors of one dtype")

    def _note_read(self, mode: tuple[bool, bool], softmax: bool, reader: str) -> None:
        if mode[0] and mode not in self._read:
            self.claim.ran = False
            self.claim.reason = f"{f'`{reader}`' if reader else 'something'} reads its logits, so they are made in full"
        self._read[mode] = softmax or self._read.get(mode, False)

    def __call__(self, module: nn.Linear, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not _suits(module, args[0]) or in_function_forward():
            return own_forward(module, *args, **kwargs)
        (input,), mode = args, (torch.is_grad_enabled(), module.training)
        if mode[0]:
            self.claim.ran = mode not in self._read
        # Deferring takes a copy of the weight, which is then at least as large as the logits.
        small = input.numel() <= input.shape[-1] ** 2
        if small:
            logits = own_forward(module, input)
            # Generation reads such logits, as may a last short batch, which says nothing of the others.
            is_worth_it = torch.is_grad_enabled() or pays_against_one_kernel(logits)
            return Product((logits,)).logits() if is_worth_it else logits
        on_read = partial(self._note_read, mode)
        # Checkpointing needs a forward and its repeat to save the same tensors, though logits were read in between.
        if mode in self._read and not has_saved_tensor_hooks():
            return Product((own_forward(module, input),), on_read, defers_softmax=not self._read[mode]).logits()
        # Copies, so that the logits are those of this forward whenever they are read.
        operands = (input, module.weight) if module.bias is None else (input, module.weight, module.bias)
        return Product(tuple(map(operand_copy, operands)), on_read).logits()


def _suits(module: nn.Linear, input: Any) -> bool:
    if not is_plain(input) or input.ndim < 2 or not unobserved(module):
        return False
    weight: Tensor = module.weight
    if needs_reference(input, weight, module.bias) or weight.shape[1:] != input.shape[-1:]:
        return False
    parameters = (weight,) if module.bias is None else (weight, module.bias)
    cast = autocast_dtype(input.device) is not None
    return all(p.device == input.device and (cast or p.dtype == input.dtype) for p in parameters)
