"""The hooks on one decoder: they cut its blocks' arguments to this rank's tokens, and gather its outputs."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from speed_strategy._compat import tree_leaves
from speed_strategy.sequence_parallel.split import KEYWORD, Split
from speed_strategy.zero.comm.sequence_group import Meeting, Pass, SequenceGroup

# The further outputs that are gathered. A call that asks for another runs whole.
GATHERED = ("output_hidden_states", "output_router_logits")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_runs_whole = False


@contextmanager
def running_whole() -> Iterator[None]:
    """Meanwhile no pass is split. All ranks of a group must enter this together."""
    global _runs_whole
    _runs_whole = True
    try:
        yield
    finally:
        _runs_whole = False


class Stack:
    def __init__(self, name: str, decoder: Any, blocks: Sequence[nn.Module], group: SequenceGroup) -> None:
        self.name, self.decoder, self.blocks, self.group = name, decoder, blocks, group
        # What the probe has learnt, by a tensor's name and its number of axes. For the blocks' arguments it is the axis
        # of the tokens. For the decoder's outputs it is that, and whether the rows have been flattened into it.
        self.argument_axes: dict[tuple[str, int], int] = {}
        self.output_axes: dict[tuple[str, int], tuple[int, bool]] = {}
        # Some decoders need all tokens as soon as the last block ends.
        self.gathers_early = False
        # The last pass, if it was split.
        self.latest: Split | None = None
        self._pass = ExitStack()
        self._gives_tuple = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            enter, decoder = hooks.enter_context, self.decoder
            enter(decoder.register_forward_pre_hook(_Hook(self._enter), with_kwargs=True))
            enter(decoder.register_forward_hook(_Hook(self._leave), with_kwargs=True, prepend=True, always_call=True))
            hooks.push(self._pass)
            for block in self.blocks:
                enter(block.register_forward_pre_hook(_Hook(self._enter_block), with_kwargs=True, prepend=True))
            if self.gathers_early:
                enter(self.blocks[-1].register_forward_hook(_Hook(self._leave_last_block), with_kwargs=True))
            yield

    def _enter(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.group.is_usable:
            return None
        self.latest = None
        given = dict(zip(_names(decoder), args, strict=False)) | kwargs
        tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if tokens is None or tokens.ndim < 2 or (split := self.begin(given, tokens)) is None:
            return None
        self._pass.enter_context(_own_random_numbers(tokens.device, self.group.rank))
        self._gives_tuple = kwargs.get("return_dict", decoder.config.return_dict) is False
        return args, kwargs | {KEYWORD: split} | ({"return_dict": True} if self._gives_tuple else {})

    def begin(self, given: dict[str, Any], tokens: Tensor) -> Split | None:
        """None if the pass is to run whole on this rank, to the same result."""
        (rows, length), trains = tokens.shape[:2], torch.is_grad_enabled()
        if _runs_whole or not rows or length < self.group.size:
            return None
        if (reason := _needs_all_tokens(given, self.decoder.config)) is not None:
            if trains:
                warnings.warn(
                    f"sequence_parallel can't split a pass {reason}, so each rank runs it whole.", stacklevel=1
                )
            return None
        leaves = tree_leaves([given[name] for name in sorted(given)])
        digest = digest_of(self.name, (leaf for leaf in leaves if isinstance(leaf, Tensor)))
        meeting = self.group.meet(Pass.FORWARD if trains else Pass.WITHOUT_GRADIENTS, digest)
        if meeting is Meeting.OTHER_INPUTS and trains:
            size = self.group.size
            raise RuntimeError(
                f"sequence_parallel={size} splits one batch over {size} ranks, but they have given {self.name} "
                f"different inputs. Divide the data by group, as in DistributedSampler(data, world_size // {size}, "
                f"rank // {size}), and seed whatever shuffles or changes it at random with rank // {size}."
            )
        return Split(self.group, rows, length, digest) if meeting is Meeting.TOGETHER else None

    def _enter_block(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (split := kwargs.get(KEYWORD)) is None:
            return None
        # The first is the hidden state. A view of it that backward has saved would keep all tokens' in memory.
        names = [*_names(block), *map(str, range(len(args)))]
        cut = [self._cut(split, name, value, name == names[0]) for name, value in zip(names, args, strict=False)]
        return tuple(cut), {name: self._cut(split, name, value, name == names[0]) for name, value in kwargs.items()}

    def _cut(self, split: Split, name: str, value: Any, copies: bool) -> Any:
        def cut(tensor: Tensor) -> Tensor:
            axis = self.argument_axis(split, name, tensor)
            if axis is None or tensor.shape[axis] != split.length:
                return tensor
            if tensor is value and not tensor.is_floating_point():
                split.uncut[name] = tensor
            own = tensor.narrow(axis, split.start, split.own)
            return own.clone(memory_format=torch.contiguous_format) if copies else own

        # A cache would get only this rank's keys. Masks are for attention, which sees all tokens.
        return None if _is_cache(value) else value if "mask" in name else map_tensors(cut, value)

    def argument_axis(self, split: Split, name: str, tensor: Tensor) -> int | None:
        return self.argument_axes.get((name, tensor.ndim))

    def _leave_last_block(self, block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if (split := kwargs.get(KEYWORD)) is None:
            return None
        if isinstance(output, Tensor):
            return self.gather(split, "last block", output)
        return (self.gather(split, "last block", output[0]), *output[1:])

    def _leave(self, decoder: nn.Module, args: Any, *rest: Any) -> Any:
        """After an exception, torch gives no output, and in some versions no keyword arguments."""
        if not self.group.is_usable:
            return None
        self._pass.close()
        if len(rest) < 2 or (output := rest[1]) is None or (split := rest[0].get(KEYWORD)) is None:
            return None
        # The last of the hidden states is also an output of its own.
        gathered: dict[int, Tensor] = {}

        def gather(name: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in gathered:
                gathered[id(tensor)] = self.gather(split, name, tensor)
            return gathered[id(tensor)]

        for name, value in [*output.items()]:
            output[name] = _NoCache() if _is_cache(value) else map_tensors(functools.partial(gather, name), value)
        self.latest = split
        return output.to_tuple() if self._gives_tuple else output

    def gather(self, split: Split, name: str, tensor: Tensor) -> Tensor:
        if (found := self.output_axes.get((name, tensor.ndim))) is None:
            return tensor
        axis, rows = found[0], split.rows if found[1] else 1
        if tensor.shape[axis] != rows * split.own:
            return tensor
        return split.gather(tensor.unflatten(axis, (rows, -1)), axis + 1).flatten(axis, axis + 1)


class _Hook:
    """In a copy or a pickle of the model it does nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return None if self._method is None else self._method(*args)

    def __reduce__(self) -> Any:
        return _Hook, ()


class _NoCache:
    """With None in its place, a later pass would silently start from nothing."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            "sequence_parallel has split the pass that this cache is from, and kept no keys or values. "
            "Give that pass a cache, such as DynamicCache(), and each rank will run it whole."
        )


def _is_cache(value: Any) -> bool:
    return isinstance(value, sys.modules["transformers"].Cache)


def _needs_all_tokens(given: dict[str, Any], config: Any) -> str | None:
    if any(map(_is_cache, given.values())) or (given.get("use_cache") and not torch.is_grad_enabled()):
        return "that fills a cache"
    if given.get("encoder_hidden_states") is not None:
        return "with cross-attention"
    if given.get("deepstack_visual_embeds") is not None:
        return "that adds image features between its blocks"
    options = {"output_attentions": config.output_attentions} | {k: v for k, v in given.items() if v is not None}
    asked = (name for name, value in options.items() if name.startswith("output_") and value is True)
    return next((f"with {name}" for name in asked if name not in GATHERED), None)


def _names(module: nn.Module) -> list[str]:
    """Of the positional arguments of its forward, or of that which it wraps, as the result of `torch.compile` does."""
    names = _positional(type(module).forward)
    return _names(*module.children()) if not names and len(module._modules) == 1 else names


@functools.cache
def _positional(forward: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A container without a changed tensor stays the same object, since blocks may pass things on in it."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) not in (tuple, list, dict):
        return value
    old = [*value.values()] if type(value) is dict else value
    new = [map_tensors(function, each) for each in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def digest_of(purpose: str, tensors: Iterable[Tensor]) -> int:
    """It waits for the device. Of embeddings and full masks, it takes a checksum of each token's bits."""
    digest = blake2b(purpose.encode(), digest_size=7)
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        sample = tensor.detach()
        if sample.ndim > 2:  # A sum in a wider type would first make a copy in that.
            sample = sample.view(integers := _INTEGERS[sample.itemsize]).sum(-1, dtype=integers)
        digest.update(sample.to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest(), "little")


@contextmanager
def _own_random_numbers(device: torch.device, rank: int) -> Iterator[None]:
    """Ranks that were seeded alike must drop out different elements in the block, and still be alike after it."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    outer = generator.get_state()
    generator.manual_seed(digest_of(str(rank), [outer]))
    inner = generator.get_state()
    try:
        yield
    finally:
        was_used = not torch.equal(generator.get_state(), inner)
        generator.set_state(outer)
        if was_used:  # Or the next pass would draw the same.
            torch.rand(1, device=device)
