"""Finds out how examples can share a batch without changing what the model computes for each.

The trials run on a stand-in: the model's own code at its full size, in training mode, with random weights that take no
memory and little time. It follows from the configuration alone, so every rank gets the same answers from it, whether or
not it holds weights. And no path through it is closed by a weight that starts at zero.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from speed_strategy._compat import TorchDispatchMode
from speed_strategy._transformers_compat import set_experts_implementation
from speed_strategy.data.packing.transformers_models import has_alibi, keep_samples_apart, rescaling_length
from speed_strategy.recipe.config.model import FLASH
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.batches import Batch, BatchLayout, Traits, collate
from speed_strategy.recipe.data.sequences import Sequences
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.model.attention import without_flash, without_hub_kernels
from speed_strategy.recipe.model.balancing import find_balancing

# Of the logits' spread. Parts that compute in float32 round to about 1e-6 of it, and leaks come to 1e-2 or more.
_TOLERANCE = 1e-4
_SPAN = 4
_SPANS = re.compile(r".*(window|window_size|chunk_size)|floor_scale")
_RANK = 32
# Blocks that differ only in this are alike.
_NUMBER = {"layer_idx": None}
_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_DRAWS = (_aten.bernoulli, _aten.bernoulli_, _aten.uniform_, _aten.exponential_, _aten.rand, _aten.rand_like)


def choose_layout(recipe: Recipe, model: PreTrainedModel, sequences: Sequences) -> BatchLayout:
    """Every rank works out the same layout, without communicating."""
    traits, rows, name = probe(model, recipe.data.sequence_length), sequences.train, model.config.model_type
    if recipe.model.config.get("output_router_logits") is False:
        traits = replace(traits, balancing=None)
    if rows.runs_on:
        # Such text has no padding, and its documents are meant to see those before them.
        return BatchLayout(traits=replace(traits, needs_mask=False))
    if not traits.pads:
        reason = f"padding changes what this {name} computes, so each has a micro-batch to itself"
        return BatchLayout(traits=traits, by_length=reason, longest_shared=0)
    lengths, limit = np.concatenate([rows.lengths, sequences.validation.lengths]), rescaling_length(model.config)
    if limit is not None and lengths.min() <= limit < lengths.max():
        reason = (
            f"one of over {limit:,} tokens rescales the positions of its whole micro-batch, so it has one to itself"
        )
        return BatchLayout(traits=traits, by_length=reason, longest_shared=limit)
    if recipe.data.packing and not traits.packs:
        reason = "needs a padding mask" if traits.needs_mask else "doesn't keep packed examples apart"
        return BatchLayout(traits=traits, by_length=f"this {name} {reason}")
    if (attention := recipe.model.attn_implementation) in FLASH:
        reason = f"{attention} keeps packed examples apart only in a micro-batch of one row"
        return BatchLayout(traits=replace(traits, packs=False), by_length=reason if recipe.data.packing else None)
    return BatchLayout(traits=traits)


def probe(model: PreTrainedModel, length: int) -> Traits:
    """For sequences of up to `length` tokens. It reads nothing of the model but its class and configuration."""
    name = model.config.model_type
    remedy = "Correct model.config, or choose another model."
    with blame(f"Cannot try out how the {name} treats a batch", remedy), _stand_in_for(model, length) as stand_in:
        trial = _Trial(stand_in, length)
        if not trial.is_causal():
            keys = [key for key in ("is_decoder", "is_causal", "causal") if getattr(model.config, key, None) is False]
            raise RecipeError(
                f"As it is configured, the {name} lets a token see those after it, so it can't learn to predict them. "
                + (f"Add model.config.{keys[0]}=true." if keys else "Choose a causal language model.")
            )
        traits = trial.traits
        if trial.pads(traits):
            return replace(traits, packs=trial.packs())
        traits = replace(traits, packs=False, needs_mask=True)
        return traits if trial.pads(traits) else replace(traits, needs_mask=False, pads=False)


class _Trial:
    def __init__(self, model: PreTrainedModel, length: int) -> None:
        self._model = model
        vocabulary = model.config.get_text_config().vocab_size
        # Each is longer than a window, and the second starts inside one. Special ids are at a vocabulary's ends.
        sizes = [max(min(size, length // 2), 2) for size in (2 * _SPAN - 1, 2 * _SPAN + 1)]
        self._examples = [torch.randint(vocabulary // 4, vocabulary // 2 + 1, (size,)) for size in sizes]
        self._width = min(sum(sizes) + 2, max(length, sum(sizes)))
        balancing = find_balancing(model, self._examples[1][None])
        self.traits = Traits(adds_loss=balancing is None and self._adds_loss(), balancing=balancing)
        self._alone = [self._run([{"input_ids": ids}], self.traits) for ids in self._examples]

    def _adds_loss(self) -> bool:
        """A family that has a cross-entropy of its own may not even shift the labels, so its loss is never used."""
        calls: list[None] = []

        def nothing(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(None)
            return torch.zeros(())

        self._model.loss_function = nothing
        ids = self._examples[0][None]
        loss = self._model(input_ids=ids, labels=ids, use_cache=False).loss
        return bool(calls and loss)

    def _run(self, samples: list[Batch], traits: Traits, width: int | None = None) -> tuple[Tensor, Tensor]:
        """The first row's logits, and what the model adds to the loss."""
        batch = collate([sample | {"labels": sample["input_ids"]} for sample in samples], width)
        outputs = self._model(**traits.inputs(batch, training=True))
        return outputs.logits[0, : len(samples[0]["input_ids"])], outputs.loss if traits.adds_loss else torch.zeros(())

    def is_causal(self) -> bool:
        ids = self._examples[1].clone()
        half = len(ids) // 2
        ids[half:] += 1
        return _agree(self._run([{"input_ids": ids}], self.traits)[0][:half], self._alone[1][0][:half])

    def pads(self, traits: Traits) -> bool:
        logits, added = self._run([{"input_ids": self._examples[0]}], traits, self._width)
        return _agree(logits, self._alone[0][0]) and torch.allclose(added, self._alone[0][1], rtol=1e-6, atol=0)

    def packs(self) -> bool:
        if has_alibi(self._model.get_decoder()):
            return False
        positions = torch.cat([torch.arange(len(ids)) for ids in self._examples])
        sample = {"input_ids": torch.cat(self._examples), "position_ids": positions}
        try:
            with keep_samples_apart(self._model):
                logits, _ = self._run([sample, sample], self.traits, self._width)
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes no positions, or others than these.
            return False
        return _agree(logits, torch.cat([logits for logits, _ in self._alone]))


def _agree(logits: Tensor, expected: Tensor) -> bool:
    # A model may rule tokens out with the lowest number there is.
    spread = (expected - expected.median()).abs().median()
    return torch.allclose(logits, expected, rtol=0, atol=_TOLERANCE * float(spread))


@contextmanager
def _stand_in_for(model: PreTrainedModel, length: int) -> Iterator[PreTrainedModel]:
    """Windows and chunks that `length` tokens would exceed have only `_SPAN` tokens, so that a few exceed them too."""
    config = without_flash(copy.deepcopy(model.config))
    # The grouped product has no float64, without which rounding could decide a router's choice.
    set_experts_implementation(config, "eager")
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if _SPANS.fullmatch(key) and type(value) is int and _SPAN < value < length:
            setattr(text, key, _SPAN)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), _in_float64():
        torch.default_generator.manual_seed(0)
        with torch.device("meta"), without_hub_kernels():
            stand_in = type(model)(config).double()
        compute_buffers(stand_in)
        values = torch.randn(max(sum(param.shape) for param in stand_in.parameters()) + 2**12)
        scaled = values / _RANK**0.5
        for module in stand_in.modules():
            for name, param in module.named_parameters(recurse=False):
                source, offset = scaled if param.ndim > 1 else values, int(torch.randint(2**12, ()))
                setattr(module, name, nn.Parameter(source.as_strided(param.shape, [1] * param.ndim, offset)))
        _skip_repeats(stand_in)
        with _Thrifty(scaled):
            yield stand_in.train()


def compute_buffers(model: PreTrainedModel) -> None:
    """As from_pretrained does, for a model on the meta device. Its weights stay there."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def _skip_repeats(model: PreTrainedModel) -> None:
    """Of the blocks that are built and configured alike, two run, in case one hands something on to the next."""
    config = model.config.get_text_config()
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == getattr(config, "num_hidden_layers", None):
            lists = [value for value in vars(config).values() if isinstance(value, list) and len(value) == len(stack)]
            lists = [values for values in lists if values != list(range(len(stack)))]
            results: dict[str, list[Any]] = {}
            for number, block in enumerate(stack):
                kind = repr([_settings(block), [values[number] for values in lists]])
                if len(seen := results.setdefault(kind, [])) < 2:
                    seen.append(None)
                    block.register_forward_hook(partial(_remember, seen))
                else:
                    block.forward = partial(_hand_on, seen)


def _settings(block: nn.Module) -> list[Any]:
    plain = bool | int | float | str
    return [
        (type(module), {key: value for key, value in vars(module).items() if isinstance(value, plain)} | _NUMBER)
        for module in block.modules()
    ]


def _remember(results: list[Any], block: nn.Module, args: Any, result: Any) -> None:
    results[0] = result


def _hand_on(results: list[Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return hidden_states if isinstance(results[0], Tensor) else (hidden_states, *results[0][1:])


@contextmanager
def _in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Thrifty(TorchDispatchMode):
    """Multiplies by a large weight as by one of low rank, and turns dropout and a router's noise into constants."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self._address = weights.data_ptr()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS:
            # Some routers cast their input to float32, and count on their weights to have that dtype.
            *bias, rows, weight = args = [operand.to(args[-2].dtype) for operand in args]
            if weight.untyped_storage().data_ptr() == self._address and min(weight.shape[-2:]) > _RANK:
                args = *bias, rows @ weight[..., :_RANK] * (_RANK / rows.shape[-1]) ** 0.5, weight[..., :_RANK, :]
        result = func(*args, **kwargs or {})
        return result.fill_(1) if func.overloadpacket in _DRAWS else result
