"""What `Packing` does in either trainer, once a batch's samples have been chosen."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from speed_strategy._compat import guard_hooks
from speed_strategy.data.dropping_layer import DroppingLayer
from speed_strategy.data.order import Analysis, checked_analysis
from speed_strategy.data.packing.in_hand import ATTENTION, CROSS_ENTROPY, Rows, in_hand, replacing
from speed_strategy.data.packing.layout import Layout, PaddedBatch, Padding, Targets, fill_rows
from speed_strategy.data.packing.probe import WAY_OUT, Step, probe, rehearse
from speed_strategy.data.packing.transformers_models import follow_rows_in_hand, has_alibi, longest_row, models_in
from speed_strategy.data.schedule import checked_count
from speed_strategy.ranks import gather_objects


class PackingOptions:
    _packer: "Packer | None" = None

    def __init__(self, analysis: Analysis, *, row_length: int, metric: str = "seqlen", seed: int = 0) -> None:
        """The loader's `batch_size` counts rows.

        Args:
            analysis: The analyzer's folder, or a dict from the metric's name to its values.
            row_length: The tokens in a row.
            metric: The metric that holds the samples' lengths.
            seed: Decides the order.
        """
        self.analysis, self.metric = checked_analysis(analysis), metric
        self.row_length = checked_count("row_length", row_length)
        self.seed = checked_count("seed", seed, least=0)

    def pack(self, batch: Any, lengths: np.ndarray) -> Any:
        """Fill one row after another with the samples of a padded batch, which is not changed."""
        assert self._packer is not None
        return self._packer.pack(batch, lengths)

    @property
    def segments(self) -> Tensor | None:
        """For each token of the latest batch's rows, the number of its sample in that batch, or -1. On the host."""
        layout = self._packer.layout if self._packer else None
        return None if layout is None else torch.from_numpy(layout.segments)

    def _close_packer(self) -> None:
        if self._packer:
            self._packer.close()
        self._packer = None


class Packer:
    """For one fit. It probes the model with the first batch. `close` undoes whatever is entered in `changes`."""

    def __init__(self, row_length: int, model: nn.Module, step: Step, device: torch.device, world_size: int) -> None:
        self._row_length, self._model, self._step = row_length, model, step
        self._device, self._world_size = device, world_size
        self._padding, self.changes = Padding(), ExitStack()
        self._targets: Targets | None = None
        self._has_positions = False
        self._rows: Rows | None = None
        self.layout: Layout | None = None

    def pack(self, batch: Any, lengths: np.ndarray) -> Any:
        padded = PaddedBatch(batch, lengths, self._padding)
        if self._targets is None:
            self._targets, self._has_positions = self._prepare_model(padded), padded.has_positions
        rows, tokens = fill_rows(lengths, self._row_length), int(padded.counts.sum())
        # Each new shape costs torch.compile a compilation, so only a row that is mostly empty is cut.
        is_short = rows[-1] == 0 and 2 * tokens < self._row_length
        self.layout = Layout.of(padded.counts, rows, max(tokens, 2) if is_short else self._row_length)
        return padded.packed(self.layout, self._targets)

    def _prepare_model(self, batch: PaddedBatch) -> Targets:
        model, step = rehearse(self._model, self._step, batch, self._row_length, self._device)
        for each in models_in(model):
            if has_alibi(each):
                raise ValueError(
                    f"The ALiBi bias of {type(each).__name__} grows along a row, so in Packing's rows it would round "
                    f"away the later samples' scores. {WAY_OUT}"
                )
            if (limit := longest_row(each.config)) is not None and limit < self._row_length:
                raise ValueError(
                    f"Beyond {limit} tokens, {type(each).__name__} rescales a sample by what it is packed with, but "
                    f"Packing's row_length is {self._row_length}. Lower that to {limit}. Or else: {WAY_OUT}"
                )
        self.changes.enter_context(follow_rows_in_hand(model))
        of_all_ranks = partial(gather_objects, self._world_size)
        targets, in_attention = probe(model, step, batch, self._row_length, self._device, of_all_ranks)
        if in_attention and _drops_tokens(model):
            raise ValueError(
                "TokenDropping shows blocks a selection of a row, in which Packing can keep samples apart only for the "
                f"models of transformers. Remove TokenDropping. Or else: {WAY_OUT}"
            )
        for name, is_needed in ((ATTENTION, in_attention), (CROSS_ENTROPY, targets.in_cross_entropy)):
            if is_needed:
                self.changes.enter_context(replacing(name))
        self.changes.callback(guard_hooks())
        return targets

    def take_up(self, rows: slice = slice(None)) -> None:
        """From before a forward pass on these rows of the latest batch, until `put_down` after its backward pass."""
        assert self.layout is not None
        assert self._targets is not None
        in_hand.rows = self._rows = Rows(self.layout[rows], self._targets, self._has_positions, self._device)

    def check_loss(self) -> None:
        """After a backward pass. The probe's small batch in evaluation mode may have taken another path."""
        if (rows := self._rows) is not None and rows.targets.in_cross_entropy and not rows.has_hidden_targets:
            raise ValueError(
                "Packing hides padding and each sample's first token from this step's loss in F.cross_entropy, but in "
                "training no call of that got all of the rows' targets. Make one such call, or take the targets from "
                "a `labels` entry of the batch, with -100 for padding."
            )

    def put_down(self) -> None:
        if in_hand.rows is self._rows:
            in_hand.rows = None

    def close(self) -> None:
        self.put_down()
        self.changes.close()


def _drops_tokens(model: nn.Module) -> bool:
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return any(isinstance(getattr(hook, "__self__", None), DroppingLayer) for hook in hooks)
