"""Gives values to a model that was built on the meta device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy.zero.notices import notice
from speed_strategy.zero.placement import HOST


def meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: t for name, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta}


def allocate(tensor: Tensor, keep: Callable[[Tensor], Tensor] = lambda values: values) -> None:
    """Give a meta tensor uninitialised memory on the host. It stays the same object, so ties hold."""
    values = keep(torch.empty_like(tensor, device=HOST))
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


@torch.no_grad()
def initialise(model: nn.Module, keep: Callable[[Tensor], Tensor]) -> None:
    """Run the model's own initialisation on its meta tensors, and on no others."""
    missing = meta_tensors(model)
    for tensor in missing.values():
        allocate(tensor, lambda values: keep(values).fill_(torch.nan if values.is_floating_point() else 0))
    notice(
        f"{len(missing)} tensors on the meta device get their modules' default initialisation. What the model's "
        "constructor did to them is not repeated."
    )
    wanted = set(missing.values())
    places: list[Any] = [
        (own, name, t) for m in model.modules() for own in (m._parameters, m._buffers) for name, t in own.items()
    ]
    versions = {tensor: tensor._version for tensor in wanted}
    try:
        # Initialisers write to all of a module's tensors, so those that have values are hidden behind meta ones.
        for own, name, tensor in places:
            if tensor is not None and tensor not in wanted:
                twin = torch.empty_like(tensor, device="meta")
                own[name] = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
        for module, initialiser in _initialisers(model):
            if not wanted.isdisjoint((*module.parameters(), *module.buffers())):
                initialiser()
        # PEFT starts one matrix of each pair at zero, in place of its layer's own initialisation.
        for layer in (m for m in model.modules() if hasattr(m, "reset_lora_parameters")):
            for adapter in {*layer.lora_A, *layer.lora_embedding_A}:  # type: ignore[misc]
                layer.reset_lora_parameters(adapter, True)  # type: ignore[operator]
    finally:
        for own, name, tensor in places:
            if tensor not in wanted:
                own[name] = tensor
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor in wanted and tensor.numel() and _is_unset(tensor, versions[tensor]):
            raise ValueError(
                f"{name} is on the meta device, and nothing gives it values. Give its module a reset_parameters() "
                "that does, load it with speed_strategy.load_safetensors, or build the model in configure_model."
            )


def _is_unset(tensor: Tensor, version: int) -> bool:
    return bool(tensor.max().isnan()) if tensor.is_floating_point() else tensor._version == version


def _initialisers(module: Any) -> Iterator[tuple[nn.Module, Callable[[], Any]]]:
    """Children come first, as when a model is constructed."""
    if hasattr(module, "initialize_weights") and hasattr(module, "_init_weights"):  # A model of transformers.
        for member in (*module.modules(), *module.parameters(), *module.buffers()):
            vars(member).pop("_is_hf_initialized", None)
        yield module, module.initialize_weights
        return
    for child in module.children():
        yield from _initialisers(child)
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(getattr(module, name, None)):
            yield module, getattr(module, name)
            return
