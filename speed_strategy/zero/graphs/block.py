"""Decides for each call of a block whether it runs eagerly, is rehearsed, is captured or is replayed."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._compat import tree_leaves
from speed_strategy._logging import notice
from speed_strategy.config import SpeedConfig
from speed_strategy.ops.core.autocast import autocast_dtype
from speed_strategy.zero.graphs.calls import NotCapturable, output_tensors, require_ordinary_modes, signature
from speed_strategy.zero.graphs.graph import Graph
from speed_strategy.zero.graphs.rehearsal import Rehearsal
from speed_strategy.zero.graphs.snapshot import Snapshot
from speed_strategy.zero.units import find_units

# For one block. Each graph keeps its activations for the whole fit, and a rehearsal is slower than an eager call.
_MOST_GRAPHS, _MOST_REHEARSALS, _MOST_SIGNATURES = 4, 8, 64


class GraphedBlocks:
    """A model's blocks, for the length of a fit."""

    def __init__(self, model: nn.Module, config: SpeedConfig, device: torch.device, sharded: bool) -> None:
        self.blocks: list[GraphedBlock] = []
        self._said: set[str] = set()
        # A lone layer launches fewer kernels than a replay does.
        modules = [unit for unit in find_units(model, config.units) if unit._modules or config.units]
        modules = modules or [child for child in model.children() if child._modules]
        if device.type != "cuda":
            self._say("the model", "it is not on a GPU")
        elif sharded:
            self._say("the model", "stage 3 gathers its weights to another place for each use")
        elif not modules:
            self._say("the model", 'it has no blocks: name some, as in units=["Block"]')
        else:
            # Graphs are captured on this stream, since the default one can't capture. It overlaps nothing: it and the
            # compute stream wait for each other around a capture, and replays run on the compute stream.
            stream = torch.cuda.Stream(device)
            for module in dict.fromkeys(modules):
                say = partial(self._say, type(module).__name__)
                if module._compiled_call_impl is not None:
                    say("it is compiled or checkpointed")
                elif any(getattr(each._compiled_call_impl, "tiling", None) for each in module.modules()):
                    say("its MLP runs in tiles")
                else:
                    self.blocks.append(GraphedBlock(module, stream, say))

    def remove(self) -> None:
        """Release all graphs at once, since releasing one may free the cuBLAS workspace that the others use."""
        while self.blocks:
            self.blocks.pop().remove()

    def _say(self, what: str, why: str) -> None:
        if (message := f"cuda_graphs: {what} runs eagerly, because {why}.") not in self._said:
            self._said.add(message)
            notice(message)


class GraphedBlock:
    """Runs one block, as a graph where it can.

    It is installed where `Module.compile` puts a compiled call, so copies and pickles of the module leave it out. Calls
    with one signature run eagerly until one has had its backward pass. The next is rehearsed, and the one after that is
    captured.
    """

    # The compiled call that it wraps, which `Recomputed` may have.
    inner = None

    def __init__(self, module: nn.Module, stream: torch.cuda.Stream, say: Callable[[str], None]) -> None:
        self._module, self._stream, self._say = module, stream, say
        self._graphs: dict[Hashable, list[Graph]] = defaultdict(list)
        self._kept: list[Graph] = []
        self._familiar: dict[Hashable, Rehearsal | None] = {}
        self._rehearsals = 0
        self._refused = False
        self.replays = 0
        module._compiled_call_impl = self

    def remove(self) -> None:
        if self._module._compiled_call_impl is self:
            del self._module._compiled_call_impl
        self._graphs.clear()
        while self._kept:
            self._kept.pop().release()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._refused or not torch.is_grad_enabled():
            return self._module._call_impl(*args, **kwargs)
        found: dict[int, Tensor] = {}
        try:
            require_ordinary_modes()
            cast = autocast_dtype(self._stream.device)
            key, tensors = (signature((args, kwargs), found), cast), [*found.values()]
            run = self._ready_graph(key) or self._next_step(key, args, kwargs, tensors)
        except NotCapturable as refusal:
            self._say(str(refusal))
            run = None
        if isinstance(run, Graph):
            self.replays += 1
            return run(tensors)
        return self._module._call_impl(*args, **kwargs) if run is None else run()

    def _ready_graph(self, key: Hashable) -> Graph | None:
        for graph in self._graphs.get(key, ()):
            if not graph.busy and graph.snapshot.change() is None:
                return graph
        return None

    def _next_step(
        self, key: Hashable, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Graph | Callable[[], Any]:
        rehearsal = self._familiar.get(key)
        changed = None if rehearsal is None else rehearsal.snapshot.change()
        full = len(self._kept) >= _MOST_GRAPHS or len(self._familiar) >= _MOST_SIGNATURES
        if full or (self._rehearsals >= _MOST_REHEARSALS and (rehearsal is None or changed)):
            raise NotCapturable(self._why_no_graph(key, changed))
        if sys.getprofile() is not None:
            raise NotCapturable("a Python profiler is running")
        if key not in self._familiar:
            if self._graphs:
                self._say("the shapes or other arguments of this call are new")
            return partial(self._run_eagerly, key, args, kwargs)
        try:
            if rehearsal is None or changed:
                self._familiar[key] = rehearsal = Rehearsal(Snapshot(self._module), tensors, dry=False)
                self._rehearsals += 1
                return partial(self._rehearse, rehearsal, key, args, kwargs)
            self._familiar[key] = None
            self._kept.append(graph := Graph(self._module, rehearsal))
            graph.capture(args, kwargs, tensors, self._stream)
        except NotCapturable:
            self._refused = True
            raise
        self._graphs[key].append(graph)
        return graph

    def _why_no_graph(self, key: Hashable, changed: str | None) -> str:
        graphs = self._graphs.get(key, [])
        if changed := changed or (graphs[-1].snapshot.change() if graphs else None):
            return f"{changed} keeps changing"
        return "it is called too often before a backward pass" if graphs else "its shapes or arguments keep changing"

    def _run_eagerly(self, key: Hashable, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = self._module._call_impl(*args, **kwargs)
        nodes = {leaf.grad_fn for leaf in tree_leaves(result) if type(leaf) is Tensor} - {None}
        for node in nodes:
            node.register_prehook(partial(self._in_backward, key))  # type: ignore[union-attr]
        if not nodes:
            self._familiar.setdefault(key)
        return result

    def _in_backward(self, key: Hashable, _: Any) -> None:
        self._familiar.setdefault(key)
        if torch.is_grad_enabled():
            self._refuse("its backward pass is differentiated again")

    def _rehearse(self, rehearsal: Rehearsal, key: Hashable, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._familiar[key] = None
        with rehearsal.watching():
            result = self._module._call_impl(*args, **kwargs)
        self._familiar[key] = rehearsal
        try:
            list(output_tensors(tree_leaves(result)))
        except NotCapturable as refusal:
            rehearsal.problem = str(refusal)
        if rehearsal.problem is not None:
            self._refuse(rehearsal.problem)
        return result

    def _refuse(self, why: str) -> None:
        self._refused = True
        self._familiar.clear()
        self._say(why)
