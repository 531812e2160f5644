"""Random layerwise token dropping: finds the transformer blocks that drop tokens, and follows the schedule."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from speed_strategy._compat import guard_hooks
from speed_strategy.config import unknown_name_message
from speed_strategy.data.dropping_layer import DroppingLayer, MicroBatch, remove_left_over
from speed_strategy.data.kept_tokens import BALANCING_LOSS, checked_layouts
from speed_strategy.data.schedule import Schedule, ScheduleLike, checked_count
from speed_strategy.zero.units import find_units


class TokenDropper:
    """The kept tokens follow from the seed, step, micro-batch, rank and block alone. No other random state is used."""

    # Defaults for stored pickles, which lack them.
    _alone = False
    _undo_guards: Callable[[], None] | None = None

    def __init__(
        self,
        schedule: ScheduleLike,
        *,
        layers: Sequence[int] | None = None,
        blocks: str | None = None,
        layouts: Mapping[str, str] | None = None,
        seed: int = 0,
    ) -> None:
        self._schedule = Schedule.of(schedule)
        for step in (1, *(last + 1 for last in self._schedule.until or ())):
            self._count_at(step)
        if layers is not None and not (isinstance(layers, Sequence) and layers and all(map(_is_integer, layers))):
            raise TypeError(f"TokenDropping's layers must be a list of block numbers, but is {layers!r}.")
        if not isinstance(blocks, str | None):
            raise TypeError(f'TokenDropping\'s blocks must be a name such as "model.layers", but is {blocks!r}.')
        self._chosen, self._blocks, self._layouts = layers, blocks, checked_layouts(layouts)
        self._seed = checked_count("TokenDropping's seed", seed, least=0)
        self.layers: list[DroppingLayer] = []
        self._block_count = 0
        self._step = self._replica = 0
        self._copies = 1
        self._micro_batches: list[MicroBatch] = []
        self._layer_tokens = torch.zeros((), dtype=torch.int64)
        self._warned = False

    @property
    def layer_tokens(self) -> int:
        return int(self._layer_tokens)

    def _count_at(self, step: int) -> int:
        count = self._schedule(step)
        if count < 1:
            raise ValueError(
                f"TokenDropping's schedule gives {count} at step {step}. It counts the tokens that a block keeps of "
                "each sequence, so it must be at least 1."
            )
        return int(count)

    def attach(
        self, model: nn.Module, device: torch.device, replica: int = 0, copies: int = 1, alone: bool = False
    ) -> None:
        """Under tensor parallelism `copies` ranks make up one `replica`, and must keep the same tokens of its batch.

        A process that trains `alone` may be in a process group all the same.
        """
        self.detach()
        self._replica, self._copies, self._alone = replica, copies, alone
        stack = list(find_stack(model, self._blocks).items())
        self._block_count, self._layer_tokens = len(stack), self._layer_tokens.to(device)
        for _, block in stack:
            remove_left_over(block)
        files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
        namespaces = [vars(sys.modules[file]) for file in files & sys.modules.keys()]
        namespaces = [namespace for namespace in namespaces if BALANCING_LOSS in namespace]
        try:
            for number in _choose_layers(len(stack), self._chosen):
                self.layers.append(DroppingLayer(*stack[number], number, self._layouts, namespaces))
        except ValueError:
            self.detach()
            raise
        self._undo_guards = guard_hooks()

    def detach(self) -> None:
        for layer in self.layers:
            layer.remove()
        if self._undo_guards is not None:
            self._undo_guards()
        self.layers, self._micro_batches, self._undo_guards = [], [], None

    def begin_micro_batch(self, step: int) -> None:
        """`step` counts from 1. The choice holds until the next call or `pause`, and backward must come before."""
        if step != self._step:
            self._step = step
            self.restart_step()
        batch = MicroBatch(self._count_at(step), (self._seed, step, len(self._micro_batches), self._replica))
        self._micro_batches.append(batch)
        for layer in self.layers:
            layer.micro_batch = batch

    def mark_tokens(self, mask: Tensor) -> None:
        self._micro_batches[-1].real = mask

    def restart_step(self) -> None:
        self._micro_batches = []

    def pause(self) -> None:
        for layer in self.layers:
            layer.micro_batch = None

    def end_step(self) -> dict[str, Tensor]:
        """The step's metrics. All ranks must call this. They stay on the device, so that nothing waits for it."""
        batches, self._micro_batches = self._micro_batches, []
        seen = sum(batch.tokens for batch in batches)
        if not seen and not self._warned:
            self._warned = True
            warnings.warn(
                f"TokenDropping had no effect in step {self._step}: none of its blocks ran in training mode with "
                "gradients on. A model from from_pretrained starts in evaluation mode: call model.train().",
                stacklevel=2,
            )
        processed = seen * self._block_count // len(self.layers) - sum(batch.dropped for batch in batches)
        added = torch.full_like(self._layer_tokens, processed)
        if dist.is_initialized() and not self._alone:
            dist.all_reduce(added)
        self._layer_tokens = self._layer_tokens + added // self._copies
        kept = torch.full_like(added, self._count_at(self._step))
        return {"data/kept_tokens": kept, "data/layer_tokens": self._layer_tokens}

    def resume(self, layer_tokens: int) -> None:
        self._layer_tokens = torch.full_like(self._layer_tokens, layer_tokens)
        self.restart_step()


class TokenDroppingOptions:
    """What a user sees of `TokenDropping`, in either trainer."""

    def __init__(
        self,
        schedule: ScheduleLike,
        *,
        layers: Sequence[int] | None = None,
        blocks: str | None = None,
        layouts: Mapping[str, str] | None = None,
        seed: int = 0,
    ) -> None:
        """Each block in `layers` processes a random selection of each sequence. The other tokens pass it by.

        Args:
            schedule: The tokens to keep of each sequence, at each step.
            layers: The numbers of the blocks that drop tokens. By default, all but the first and the last.
            blocks: The name of the module that holds the blocks, if the model has several such.
            layouts: For each argument of a block that transformers' blocks don't have, a letter for each axis:
                `b` for the batch, `t` for the tokens and `.` for any other.
            seed: Decides the selections.
        """
        self._dropper = TokenDropper(schedule, layers=layers, blocks=blocks, layouts=layouts, seed=seed)

    @property
    def layer_tokens(self) -> int:
        """The tokens that each block has processed, summed over blocks, ranks and finished steps."""
        return self._dropper.layer_tokens

    def mark_tokens(self, mask: Tensor) -> None:
        """Before a forward pass that has padding but no `attention_mask`, give the mask that it would have had."""
        self._dropper.mark_tokens(mask)

    def state_dict(self) -> dict[str, Any]:
        return {"layer_tokens": self.layer_tokens}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._dropper.resume(state_dict["layer_tokens"])


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def find_stack(model: nn.Module, name: str | None) -> dict[str, nn.Module]:
    """The blocks, by name, of the container whose name ends in `name`, or else of the only one that is trained."""
    names = {module: own for own, module in model.named_modules()}
    if name is None:
        stacks: dict[str, dict[str, nn.Module]] = {}
        for unit in find_units(model, ()):
            # The layers of an MLP head repeat too, but have no children.
            if next(unit.children(), None) is not None:
                stacks.setdefault(names[unit].rpartition(".")[0], {})[names[unit]] = unit
        stacks = {own: blocks for own, blocks in stacks.items() if any(map(_is_trained, blocks.values()))} or stacks
        if not stacks:
            raise ValueError(
                "TokenDropping found no repeated blocks in the model. Name the module that holds them, "
                'as in blocks="model.layers".'
            )
    else:
        # Wrappers such as DDP and torch.compile put names of their own in front.
        stacks = {
            own: {f"{own}.{key}": block for key, block in module.named_children()}
            for module, own in names.items()
            if f".{own}".endswith(f".{name}")
        }
        if not stacks:
            lists = [own for module, own in names.items() if isinstance(module, nn.ModuleList | nn.Sequential)]
            raise ValueError(f"In TokenDropping's blocks: {unknown_name_message('module', name, lists)}")
    if len(stacks) > 1:
        raise ValueError(
            f"TokenDropping found several stacks of blocks: {', '.join(stacks)}. "
            f'Choose one, as in blocks="{next(iter(stacks))}".'
        )
    return next(iter(stacks.values()))


def _is_trained(block: nn.Module) -> bool:
    return any(param.requires_grad for param in block.parameters())


def _choose_layers(count: int, layers: Sequence[int] | None) -> list[int]:
    """The numbers, from 0, of the blocks that drop tokens."""
    if layers is None:
        if count < 3:
            raise ValueError(
                f"TokenDropping spares the first and the last block, and the model has only {count}. "
                "Say which drop tokens, as in layers=[0]."
            )
        return list(range(1, count - 1))
    for layer in layers:
        if not -count <= layer < count:
            raise ValueError(f"TokenDropping's layers has {layer}, but the model has {count} blocks, numbered from 0.")
    return sorted({layer % count for layer in layers})


def require_whole_sequences(sequence_parallel: int) -> None:
    if sequence_parallel > 1:
        raise ValueError(
            f"Token dropping chooses among all of a sequence's tokens, but sequence_parallel={sequence_parallel} gives "
            "each rank a part of them. Remove either."
        )
