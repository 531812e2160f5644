"""Documents to token ids, in bounded memory. A long one gets the ids that it would get in one piece."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from speed_strategy.recipe.documents import Document
from speed_strategy.recipe.tokenizer import Tokenizer

# In characters. A tokenizer takes over a hundred bytes for each, and shares a batch's pieces among the cores.
_PIECE, _CONTEXT, _BATCH = 2**15, 2**8, 2**19
_TRIES = 8
_WORD_END = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True)
class Encoded:
    """A document or a part of one.

    Attributes:
        targets: Which of the tokens the model learns to predict. None for all.
    """

    ids: np.ndarray
    targets: np.ndarray | None = None
    ends_document: bool = True


class _Piece(NamedTuple):
    """The text starts with some of the piece before, whose tokens are the first `repeated`."""

    text: str
    repeated: int
    is_last: bool


def encode_documents(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Encoded]:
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
