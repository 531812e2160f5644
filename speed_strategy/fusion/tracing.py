"""Turns a simple forward into a graph of its own operations, with each child's call as one node."""

import dis
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

# A forward with branches, contexts, text, assignments to objects or in-place operators does more than its graph.
_NOT_IN_A_GRAPH = (
    "JUMP", "FOR_ITER", "WITH", "SETUP_", "EXC", "RAISE", "YIELD", "IMPORT", "MAKE_FUNCTION", "DEREF", "INPLACE",
    "IS_OP", "CONTAINS_OP", "MODULO", "BUILD_MAP", "BUILD_SET",
    "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE", "FORMAT", "BUILD_STRING",
)  # fmt: skip
# The file name of a forward that was made from a graph.
REWRITTEN = "<fused forward>"
_NAMESPACES = (torch, nn, nn.functional)


class _Self:
    """Stands for the module. Its attributes become nodes, so they are looked up anew on each call."""

    def __init__(self, module: nn.Module, tracer: GraphAppendingTracer) -> None:
        self.__module, self.__tracer = module, tracer

    def __getattr__(self, name: str) -> Any:
        if hasattr(inspect.getattr_static(type(self.__module), name, None), "__get__"):
            raise TypeError(f"{name} is a method or a property, such as a parametrized weight, and may do anything")
        value = getattr(self.__module, name)
        if name in self.__module._modules:
            return lambda *args, **kwargs: self.__tracer.create_proxy("call_module", name, args, kwargs)
        if callable(value):
            raise TypeError(f"{name} is not a module, so there is no telling what it does")
        return self.__tracer.create_proxy("get_attr", name, (), {})


def trace(module: nn.Module) -> fx.Graph | None:
    """None unless the graph does all that the forward does."""
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or not _is_straight_torch_code(forward):
        return None
    _, *parameters = inspect.signature(forward).parameters.values()
    if any(p.kind is not p.POSITIONAL_OR_KEYWORD or p.default is not p.empty for p in parameters):
        return None
    graph = fx.Graph()
    tracer = GraphAppendingTracer(graph)
    try:
        inputs = [tracer.create_proxy("placeholder", parameter.name, (), {}) for parameter in parameters]
        graph.output(tracer.create_arg(forward(_Self(module, tracer), *inputs)))
    except Exception:  # It needs real values.
        return None
    # A call that left no node, such as torch.rand(()), has been run now and would never be run again.
    calls = sum(step.opname.startswith("CALL") for step in dis.get_instructions(forward))
    return graph if calls == sum(map(_is_written_as_a_call, graph.nodes)) else None


def as_forward(graph: fx.Graph) -> Callable[..., Any]:
    """A function of the module and the arguments of its forward."""
    code = graph.python_code(root_module="self")
    exec(compile(code.src, REWRITTEN, "exec"), code.globals)
    return code.globals["forward"]


def _is_written_as_a_call(node: fx.Node) -> bool:
    return node.op.startswith("call") and getattr(node.target, "__module__", None) not in ("_operator", "builtins")


def _is_straight_torch_code(function: FunctionType) -> bool:
    if hasattr(function, "__wrapped__"):
        return False
    for step in dis.get_instructions(function):
        if any(word in step.opname for word in _NOT_IN_A_GRAPH):
            return False
        if step.opname == "BINARY_OP" and step.argrepr.endswith(("=", "%")):
            return False
        if step.opname == "LOAD_GLOBAL" and not any(function.__globals__.get(step.argval) is m for m in _NAMESPACES):
            return False
    # torch's other packages hold wrappers, such as checkpoint, that tracing would see straight through.
    packages = (
        vars(torch).get(name) for name in function.__code__.co_names if name not in ("torch", "nn", "functional")
    )
    return not any(isinstance(package, ModuleType) for package in packages)
