"""`load_safetensors`."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from speed_strategy.zero.building import allocate


@torch.no_grad()
def load_safetensors(module: nn.Module, path: str | os.PathLike, *, strict: bool = True) -> None:
    """Load a `.safetensors` file, or a folder as `save_pretrained` writes it, with one tensor in memory at a time.

    The module may be on the meta device. Tied weights need be in the files under only one of their names, and names
    may lack a transformers model's `base_model_prefix`. Tensors that the module has no place for are ignored.

    Args:
        strict: Whether a weight that the files lack is an error. Otherwise it stays as it is.
    """
    from safetensors import SafetensorError, safe_open

    files, shapes = {}, {}
    for file in _files(Path(path)):
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    files[key], shapes[key] = file, tuple(opened.get_slice(key).get_shape())
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}.") from error

    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    targets = {name: t for name, t in module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    sources: dict[torch.Tensor, str] = {}
    for name, tensor in targets.items():
        if key := next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in files), None):
            if shapes[key] != tensor.shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {shapes[key]} in {files[key]}.")
            sources.setdefault(tensor, key)
    if strict and (missing := [name for name, tensor in targets.items() if tensor not in sources]):
        raise ValueError(f"{path} lacks {missing[0]} and {len(missing) - 1} more. Pass strict=False to load the rest.")

    places: dict[torch.Tensor, tuple[nn.Module, str]] = {
        param: (m, name) for m in module.modules() for name, param in m.named_parameters(recurse=False)
    }
    for tensor, key in sources.items():
        if tensor.is_meta:
            allocate(tensor)
            if tensor in places:
                # In configure_model at stage 3, this moves it out of memory.
                owner, name = places[tensor]
                owner.register_parameter(name, tensor)  # type: ignore[arg-type]
        # An open file keeps every page that was read from it in this process's memory.
        with safe_open(files[key], "pt") as opened:
            tensor.copy_(opened.get_tensor(key))


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (index := path / "model.safetensors.index.json").is_file():
        return sorted({path / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    if (single := path / "model.safetensors").is_file():
        return [single]
    raise FileNotFoundError(f"{path} is neither a safetensors file nor a folder with a model.safetensors or its index.")
