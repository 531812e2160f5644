"""Keeps the samples of a packed row apart in the models of transformers.

A hook gives the model positions that restart, and notes where the samples lie. Where the model then asks for a mask, it
gets a `PackedMask`, which its blocks hand down to attention. So a block that backward recomputes still has its own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from speed_strategy._transformers_compat import attention_implementation
from speed_strategy.data.packing.in_hand import Rows, in_hand
from speed_strategy.data.packing.layout import IGNORED_LABEL
from speed_strategy.ops.products.attention import attention
from speed_strategy.ops.products.documents import Documents, sent

_CACHES = ("past_key_values", "cache", "cache_params")


@dataclass(frozen=True, eq=False)
class PackedMask:
    documents: Documents
    causal: bool
    window: int | None

    def dense(self) -> Tensor:
        """[rows, 1, tokens, tokens], True where a query sees a key."""
        numbers = self.documents.numbers
        places = torch.arange(numbers.shape[1], device=numbers.device)
        seen, distance = numbers[:, None, :, None] == numbers[:, None, None, :], places[:, None] - places
        seen = seen & (distance >= 0) if self.causal else seen
        return seen if self.window is None else seen & (distance.abs() < self.window)


class _Pass:
    """The outermost model that is running on packed rows, and their documents."""

    model: Any = None
    documents: Documents | None = None


_pass = _Pass()


def keep_samples_apart(model: nn.Module) -> ExitStack:
    """For passes with `position_ids` that restart at each sample, and with no mask or cache. Closing it undoes this.

    Positions that are on the host spare a wait for the GPU.
    """
    return _hooked(model, _by_positions)


def follow_rows_in_hand(model: nn.Module) -> ExitStack:
    """For passes on the rows that `Packing` has made, whatever else they are given."""
    return _hooked(model, _by_rows_in_hand)


def models_in(model: nn.Module) -> Iterator[Any]:
    """Inner ones too, since a step may call them, and peft runs no hooks of the model that it wraps."""
    if "transformers" in sys.modules:
        from transformers import PreTrainedModel

        yield from (
            each for each in model.modules() if isinstance(each, PreTrainedModel) and "input_ids" in _names(each)
        )


def longest_row(config: Any) -> int | None:
    """Beyond it, some models rescale the positions of a whole batch, or a query by its place in the row."""
    config = config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):
        return config.floor_scale - 1
    return rescaling_length(config)


def rescaling_length(config: Any) -> int | None:
    """A position beyond it changes the rotary frequencies of its whole batch."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for options in (rope, *rope.values()):
        if isinstance(options, dict) and options.get("rope_type") == "longrope":
            return options["original_max_position_embeddings"]
        if isinstance(options, dict) and options.get("rope_type") == "dynamic":
            return config.max_position_embeddings
    return None


def has_alibi(decoder: nn.Module) -> bool:
    """That bias grows with the place in the row. Only rounding tells it from the sample's, so no short probe can."""
    return getattr(decoder, "use_alibi", False) or any("alibi" in name for name in dir(type(decoder)))


def _names(model: nn.Module) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _hooked(model: nn.Module, prepare: Callable[..., Documents | None]) -> ExitStack:
    hooks = ExitStack()
    for each in models_in(model):
        _register()
        # RoBERTa and its kin count positions from after the padding's id.
        counters = (part for part in each.modules() if hasattr(part, "create_position_ids_from_input_ids"))
        first = next((part.padding_idx + 1 for part in counters), 0)
        enter = partial(_enter, prepare, _names(each), first)
        hooks.enter_context(each.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
        hooks.enter_context(each.register_forward_hook(_leave, always_call=True))
        hooks.callback(_leave, each)
    return hooks


def _enter(prepare: Any, names: tuple[str, ...], first: int, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # An interrupt runs no hook, and so leaves its pass open.
    if _pass.model is not None and _pass.model is not model:
        return None
    _leave(model)
    given = {**{names[place]: value for place, value in enumerate(args)}, **kwargs}
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if tokens is None or tokens.ndim < 2 or any(given.get(name) is not None for name in _CACHES):
        return None
    if (documents := prepare(model, given, tokens, first if "position_ids" in names else None)) is None:
        return None
    _pass.model, _pass.documents = model, documents
    if "use_cache" in names:
        given["use_cache"] = False
    return (), given


def _leave(model: Any, *_: Any) -> None:
    if _pass.model is model:
        _pass.model = _pass.documents = None


def _is_flash(model: nn.Module) -> bool:
    return "flash" in str(attention_implementation(model))


def _by_positions(model: Any, given: dict[str, Any], tokens: Tensor, first: int | None) -> Documents | None:
    positions = given.get("position_ids")
    if positions is None or positions.ndim != 2 or given.get("attention_mask") is not None or tokens.is_meta:
        return None
    if _is_flash(model):
        return None
    documents, given["position_ids"] = _documents_of(positions, tokens)
    # With a mask, transformers doesn't look for packed samples itself, which would wait for the GPU.
    given["attention_mask"] = torch.ones_like(documents.numbers, dtype=torch.bool)
    return documents


@torch.compiler.disable
def _documents_of(positions: Tensor, tokens: Tensor) -> tuple[Documents, Tensor]:
    _register()  # The model may have been unpickled.
    on_host = positions.cpu().expand(len(tokens), -1)
    numbers = (on_host.diff(prepend=on_host[:, :1]) != 1).cumsum(1)
    return Documents(numbers, tokens.device), sent(positions, tokens.device)


def _by_rows_in_hand(model: Any, given: dict[str, Any], tokens: Tensor, first: int | None) -> Documents | None:
    rows, mask, length = in_hand.rows, given.get("attention_mask"), tokens.shape[1]
    if rows is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None
    if (documents := rows.documents(tokens.shape[0], length)) is None:
        return None
    if first is not None and not (rows.has_positions and given.get("position_ids") is not None):
        given["position_ids"] = rows.positions[:, :length] + first
    given["attention_mask"] = rows.is_real[:, :length].long()
    if _is_flash(model):
        edges, longest = documents.edges, documents.longest
        given.update(attention_mask=None, cu_seq_lens_q=edges, cu_seq_lens_k=edges)
        given.update(max_length_q=longest, max_length_k=longest)
    _hide_labels(given, rows, tokens.shape[:2])
    return documents


def _hide_labels(given: dict[str, Any], rows: Rows, shape: torch.Size) -> None:
    """A step may pass the tokens as their own labels."""
    labels = given.get("labels")
    if isinstance(labels, Tensor) and labels.shape == shape and not labels.is_floating_point():
        given["labels"] = labels.where(rows.is_target[:, : shape[1]], IGNORED_LABEL)


@cache
def _register() -> None:
    """For good, since other passes go on to transformers' own functions. A new name would change what models do."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("sdpa", partial(_attend, AttentionInterface()["sdpa"]))
    for name in ("sdpa", "eager", "flex_attention"):
        AttentionMaskInterface.register(name, partial(_mask, AttentionMaskInterface()[name], name == "sdpa"))


def _mask(stock: Callable[..., Any], is_sdpa: bool, *args: Any, **options: Any) -> Any:
    documents = _pass.documents
    if documents is None or documents.numbers.shape != (options.get("batch_size"), options.get("kv_length")):
        return stock(*args, **options)
    numbers, span, config = documents.numbers, options.get("local_size"), options.get("config")
    in_chunks = span is not None and span == getattr(config, "attention_chunk_size", None)
    # transformers allows these only for a mask that is causal or full, but for a window or chunks.
    causal, full = options.get("allow_is_causal_skip", False), options.get("allow_is_bidirectional_skip", False)
    if is_sdpa and (causal or full) and not in_chunks and _pass.model.is_backend_compatible():
        return PackedMask(documents, causal, span if span is None or causal else span + 1)
    allows = options["mask_function"]
    if in_chunks:
        places = torch.arange(numbers.shape[1], device=numbers.device)
        positions = places - places.where(numbers != numbers.roll(1, 1), 0).cummax(1).values

    def within_samples(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        pair = (positions[row, query], positions[row, key]) if in_chunks else (query, key)
        return allows(row, head, *pair) & (numbers[row, query] == numbers[row, key])

    options.update(mask_function=within_samples, attention_mask=None)
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return stock(*args, **options)


def _attend(
    stock: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(mask := attention_mask, PackedMask):
        return stock(module, query, key, value, mask, *args, **options)
    if args or options.get("position_bias") is not None or options.get("softcap") is not None:
        return stock(module, query, key, value, mask.dense(), *args, **options)
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    out = attention(
        query,
        key,
        value,
        causal=mask.causal,
        window=mask.window,
        documents=mask.documents,
        scale=scale,
        dropout=dropout,
    )
    return out.transpose(1, 2).contiguous(), None
