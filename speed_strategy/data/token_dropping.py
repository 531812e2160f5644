"""Random layerwise token dropping, as both trainers' adapters drive it."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from speed_strategy.data.blocks import choose_layers, find_stack
from speed_strategy.data.dropping_layer import DroppingLayer, MicroBatch, remove_left_over
from speed_strategy.data.kept_tokens import checked_layouts
from speed_strategy.data.schedule import Schedule, ScheduleLike, checked_count


class TokenDropper:
    """The kept tokens follow from the seed, step, micro-batch, rank and block alone. No other random state is used."""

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
        if layers is not None and not (isinstance(layers, Sequence) and layers and all(map(_is_whole, layers))):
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
        self._warned = self._alone = False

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
        try:
            for number in choose_layers(len(stack), self._chosen):
                self.layers.append(DroppingLayer(*stack[number], number, self._layouts))
        except ValueError:
            self.detach()
            raise

    def detach(self) -> None:
        for layer in self.layers:
            layer.remove()
        self.layers, self._micro_batches = [], []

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


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
