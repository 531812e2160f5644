"""Runs a decoder on a few tokens as one rank of a group would, to find its tokens' axes, and if it can be split.

One token is NaN, and attention is left out, so a NaN in any other token shows a layer that mixes them. Unlike a
comparison of results, that depends on no tolerance, and on no weight's value.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from speed_strategy._compat import tree_leaves
from speed_strategy._transformers_compat import leaving_no_recorders
from speed_strategy.sequence_parallel.split import KEYWORD, Split, Unsplittable
from speed_strategy.sequence_parallel.stack import GATHERED, Stack
from speed_strategy.zero.comm.sequence_group import SequenceGroup

# No other axis is likely to have this rank's number of tokens, or the sequence's, which the ranks don't divide.
_ROWS, _OWN = 2, 11
_MARKED = 3


def probe(stack: Stack, device: torch.device) -> None:
    """Fill in what the stack has to know, or raise `Unsplittable`."""
    if not stack.blocks:
        raise Unsplittable("it has no list of blocks")
    if any(getattr(module, "layerdrop", 0) for module in stack.decoder.modules()):
        raise Unsplittable("its layerdrop would leave out other blocks on each rank")
    try:
        _Rehearsal(stack).run(device, padded=True)
    except Unsplittable:
        stack.gathers_early = True
        # Without padding first, since a layer that mixes tokens may fail on the mask, which tells less.
        for padded in (False, True):
            _Rehearsal(stack).run(device, padded)


class _LoneSplit(Split):
    """It exchanges nothing."""

    attends = False

    def __init__(self, group: SequenceGroup) -> None:
        super().__init__(group, _ROWS, _OWN * group.size + 1, 0)
        # All ranks must come to the same verdict.
        self.start, self.own = 0, _OWN

    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.attends = True
        marked = torch.cat([each.isnan().any(3) for each in (query, key, value)], 1).any(1)
        output = value.new_zeros(len(query), self.own, query.shape[1], value.shape[3])
        return output.masked_fill(marked[:, :, None, None], torch.nan)

    def gather(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.index_select(axis, torch.full((self.length,), 0, device=tensor.device))


class _Rehearsal(Stack):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack.name, stack.decoder, stack.blocks, stack.group)
        self.argument_axes, self.output_axes = stack.argument_axes, stack.output_axes
        self.gathers_early = stack.gathers_early
        self._split = _LoneSplit(stack.group)
        self._labels = {module: f"{name} ({type(module).__name__})" for name, module in stack.decoder.named_modules()}
        self._running: list[nn.Module] = []

    def run(self, device: torch.device, padded: bool) -> None:
        ids = torch.zeros(_ROWS, self._split.length, dtype=torch.long, device=device)
        mask = torch.ones_like(ids)
        mask[1, -1] = not padded
        with ExitStack() as hooks:
            hooks.enter_context(leaving_no_recorders(self.decoder))
            hooks.enter_context(self.hooked())
            for module in {each for block in self.blocks for each in (block, *block.children())}:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after, prepend=True))
            try:
                with _in_evaluation(self.decoder), _WatchingPositions(self._counts_positions):
                    self.decoder(
                        input_ids=ids,
                        attention_mask=mask if padded else None,
                        use_cache=False,
                        **dict.fromkeys(GATHERED, True),
                    )
            except (Unsplittable, torch.OutOfMemoryError):
                raise
            except Exception as error:
                place = self._labels[self._running[-1]] if self._running else "it"
                raise Unsplittable(f"{place} fails on a part of a sequence: {error}") from error
        if not self._split.attends:
            raise Unsplittable("none of its blocks calls transformers' attention interface")

    def begin(self, given: dict[str, Any], tokens: Tensor) -> Split:
        return self._split

    def argument_axis(self, split: Split, name: str, tensor: Tensor) -> int | None:
        if tensor.shape.count(split.length) == 1:
            self.argument_axes[name, tensor.ndim] = tensor.shape.index(split.length)
        return super().argument_axis(split, name, tensor)

    def gather(self, split: Split, name: str, tensor: Tensor) -> Tensor:
        has_all = not {split.length, _ROWS * split.length}.isdisjoint(tensor.shape)
        if (found := _tokens_in(tensor)) is not None:
            self.output_axes[name, tensor.ndim] = found
            self._require_unmixed(tensor, "what follows its blocks")
        # A pooler may pick one token, which no NaN shows, so it must have them all to pick from.
        elif not has_all and (not self.gathers_early or tensor.isnan().any()):
            raise Unsplittable(f"its output {name} sums over the tokens")
        return super().gather(split, name, tensor)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(module)
        if module not in self.blocks:
            return
        if KEYWORD not in kwargs:
            raise Unsplittable("its blocks have no attention that goes through transformers' attention interface")
        hidden = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if _OWN not in hidden.shape:
            raise Unsplittable("its blocks don't take a hidden state for each token")
        hidden.select(hidden.shape.index(_OWN), _MARKED).fill_(torch.nan)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(first := next(iter(tree_leaves(output)), None), Tensor):
            self._require_unmixed(first, self._labels[module])
        self._running.pop()

    def _require_unmixed(self, tensor: Tensor, place: str) -> None:
        if (found := _tokens_in(tensor)) is not None:
            axis = found[0]
            marked = tensor.isnan().unflatten(axis, (-1, _OWN)).movedim(axis + 1, 0).flatten(1).any(1).tolist()
            if sum(marked) > marked[_MARKED]:
                raise Unsplittable(f"{place} mixes tokens outside transformers' attention interface")

    def _counts_positions(self) -> None:
        if self._running:
            raise Unsplittable(f"{self._labels[self._running[-1]]} counts positions from the length of its input")


def _tokens_in(tensor: Tensor) -> tuple[int, bool] | None:
    """The axis of this rank's tokens, and whether it has the rows too."""
    for size in (_OWN, _ROWS * _OWN):
        if size in tensor.shape:
            return tensor.shape.index(size), size != _OWN
    return None


class _WatchingPositions(TorchFunctionMode):
    """Notices `arange(length)`, by which every rank would take its tokens for the first."""

    def __init__(self, on_seeing: Callable[[], None]) -> None:
        super().__init__()
        self._on_seeing = on_seeing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _OWN and len(args) < 3:
            self._on_seeing()
        return result


@contextmanager
def _in_evaluation(model: nn.Module) -> Iterator[None]:
    """Not by `eval`, which a module may override."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module in training:
            module.training = True
