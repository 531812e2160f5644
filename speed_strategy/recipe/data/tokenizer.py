"""Text to token ids and back.

A run of the user's own module imports this file and may have no transformers, so that is imported late.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.builtin import BYTE_TOKENIZER
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.documents import Document
from speed_strategy.recipe.errors import RecipeError, blame

# In characters. A tokenizer takes over a hundred bytes for each, and shares a batch's pieces among the cores.
_PIECE, _CONTEXT, _BATCH = 2**15, 2**8, 2**19
_TRIES = 8
_WORD_END = re.compile(r"(?<=\S)\s")


class Tokenizer(Protocol):
    vocab_size: int
    end_id: int
    chat_template: str | dict[str, str] | None
    # The tokens that were added to the vocabulary in one piece, such as those of a chat template.
    added: dict[int, str]
    # What transformers takes for plain text in a message, though it is a token in the template.
    escaped_in_chats: list[str]

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with any start token but no end token."""

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """As `encode` for each, on all cores."""

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        """The ids of each, and no start or end token."""

    def render(self, messages: list[dict[str, Any]], template: str, opens_answer: bool, inputs: dict[str, Any]) -> str:
        """A conversation as text. The template runs in Jinja's sandbox."""

    def identity(self) -> str:
        """The same only for tokenizers that give the same ids."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    def spell(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens and all."""

    def is_special(self, token: int) -> bool:
        """Whether it is a mark, such as the end token, and no piece of text."""


class ByteTokenizer:
    """A token for each byte of UTF-8, and one that ends a document. It needs no files."""

    vocab_size = 257
    end_id = 256

    def __init__(self) -> None:
        self.chat_template: str | dict[str, str] | None = None
        self.added = {self.end_id: "<|end|>"}
        self.escaped_in_chats: list[str] = []

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        return self.encode_all(texts)

    def render(self, messages: list[dict[str, Any]], template: str, opens_answer: bool, inputs: dict[str, Any]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        texts = render_jinja_template([messages], chat_template=template, add_generation_prompt=opens_answer, **inputs)
        return texts[0][0]

    def identity(self) -> str:
        return BYTE_TOKENIZER

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token < self.end_id).decode(errors="replace")

    def spell(self, ids: Sequence[int]) -> str:
        pieces = (self.added[token].encode() if token in self.added else bytes([token]) for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def is_special(self, token: int) -> bool:
        return token == self.end_id


class PretrainedTokenizer:
    """A transformers tokenizer, from a name or a folder that the recipe gives under `key`."""

    def __init__(self, name: str, key: str) -> None:
        from transformers import AutoTokenizer

        remedy = f"Set data.tokenizer to the name or folder of a language model's tokenizer, or to {BYTE_TOKENIZER}."
        with blame(f"Cannot load a tokenizer from {key}={name}", remedy):
            self.wrapped = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.vocab_size = len(self.wrapped)
        # Given a folder with a model and no vocabulary, transformers makes an empty tokenizer.
        if self.vocab_size <= len(self.wrapped.all_special_ids):
            raise RecipeError(f"{key}={name} holds no tokenizer. {remedy}")
        if self.wrapped.eos_token_id is None:
            raise RecipeError(f"The tokenizer of {key}={name} has no token to end a document with. {remedy}")
        self.end_id: int = self.wrapped.eos_token_id
        self.chat_template: str | dict[str, str] | None = self.wrapped.chat_template
        added = self.wrapped.added_tokens_decoder
        self.added: dict[int, str] = {token: added[token].content for token in added}
        # `all_special_ids` has only those that the configuration names, and so lacks Llama 3's end of a turn.
        self._special = {token for token in added if added[token].special}
        escapes = getattr(self.wrapped, "sanitize_control_tokens", False)
        self.escaped_in_chats = [self.added[token] for token in sorted(self._special) if escapes]

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        rows = self.wrapped(texts, return_attention_mask=False, verbose=False)["input_ids"]
        return [ids[:-1] if ids[-1:] == [self.end_id] else ids for ids in rows]

    def encode_exactly(self, texts: list[str]) -> list[list[int]]:
        return self.wrapped(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def render(self, messages: list[dict[str, Any]], template: str, opens_answer: bool, inputs: dict[str, Any]) -> str:
        options: dict[str, Any] = {"chat_template": template, "add_generation_prompt": opens_answer, "tokenize": False}
        return str(self.wrapped.apply_chat_template(messages, **options, **inputs))

    def identity(self) -> str:
        tokenizer = self.wrapped
        # Encoding sets options that are part of the rules, so it comes first.
        probe = self.encode(" A probe,\n\u00e9 \u5b57 123 " + tokenizer.eos_token + " end")
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        facts = type(tokenizer).__name__, rules, probe, sorted(tokenizer.special_tokens_map.items())
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self.vocab_size]
        return str(self.wrapped.decode(known, skip_special_tokens=True))

    def spell(self, ids: Sequence[int]) -> str:
        return str(self.wrapped.decode(list(ids), clean_up_tokenization_spaces=False))

    def is_special(self, token: int) -> bool:
        return token in self._special


def load_tokenizer(recipe: Recipe) -> Tokenizer:
    return choose_tokenizer(recipe.data.tokenizer, recipe.model.pretrained)


def choose_tokenizer(name: str | None, pretrained: str | None) -> Tokenizer:
    """The one that data.tokenizer names, or else the pretrained model's, or else bytes."""
    if name is None and pretrained is not None:
        return PretrainedTokenizer(pretrained, "model.pretrained")
    if name is None or name == BYTE_TOKENIZER:
        return ByteTokenizer()
    if name.startswith("builtin:"):
        raise RecipeError(unknown_name_message("data.tokenizer", name, [BYTE_TOKENIZER]))
    return PretrainedTokenizer(name, "data.tokenizer")


@dataclass(frozen=True)
class Encoded:
    """A document or a part of one.

    Attributes:
        targets: Which of the tokens the model learns to predict. None for all.
        is_sequel: Whether it is a further example of the same dialogue as the one before.
    """

    ids: np.ndarray
    targets: np.ndarray | None = None
    ends_document: bool = True
    is_sequel: bool = False


class _Piece(NamedTuple):
    """The text starts with some of the piece before, whose tokens are the first `repeated`."""

    text: str
    repeated: int
    is_last: bool


def encode_documents(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """In bounded memory. A long document gets the ids that it would get in one piece."""
    pieces = (piece for document in documents for piece in _pieces(document, tokenizer))
    for batch in _batches(pieces):
        for piece, ids in zip(batch, tokenizer.encode_all([piece.text for piece in batch]), strict=True):
            own = ids[piece.repeated :] + [tokenizer.end_id] * piece.is_last
            yield Encoded(np.array(own, np.int32), ends_document=piece.is_last)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        # Even the shortest text has a cost.
        if (size := size + len(piece.text) + _CONTEXT) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[_Piece]:
    text, repeated = "", 0
    for block in (part[start : start + _PIECE] for part in document for start in range(0, len(part), _PIECE)):
        text += block
        if len(text) < _PIECE:
            continue
        if found := _find_cut(text, len(text) - 2 * _CONTEXT, tokenizer):
            yield _Piece(text[: found[0]], repeated, False)
            text, repeated = text[found[0] - _CONTEXT :], found[1]
    if text:
        yield _Piece(text, repeated, True)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place soon after `start` where what follows changes no token before it, and the tokens of the context there."""
    word_ends = [match.start() for match in _WORD_END.finditer(text, start, start + _CONTEXT)]
    # Some scripts have no spaces.
    for cut in word_ends[:_TRIES] or range(start, start + _TRIES):
        before, across = tokenizer.encode_all([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
        if across[: len(before)] == before:
            return cut, len(before)
    return None
