"""TorchScript's entry points. torch 2.16 no longer exports them from `torch.jit`, but they still work."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
