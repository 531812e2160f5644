"""Text to token ids and back."""

from collections.abc import Sequence
from typing import Protocol

from transformers import AutoTokenizer

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.sections import BYTE_TOKENIZER


class Tokenizer(Protocol):
    vocab_size: int
    end_id: int

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with any start token but no end token."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""


class ByteTokenizer:
    """A token for each byte of UTF-8, and one that ends a document. It needs no files."""

    vocab_size = 257
    end_id = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token < self.end_id).decode(errors="replace")


class PretrainedTokenizer:
    """A transformers tokenizer, from a name or a folder that the recipe gives under `key`."""

    def __init__(self, name: str, key: str) -> None:
        remedy = f"Set data.tokenizer to the name or folder of a language model's tokenizer, or to {BYTE_TOKENIZER}."
        with blame(f"Cannot load a tokenizer from {key}={name}", remedy):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.vocab_size = len(self._tokenizer)
        # Given a folder with a model and no vocabulary, transformers makes an empty tokenizer.
        if self.vocab_size <= len(self._tokenizer.all_special_ids):
            raise RecipeError(f"{key}={name} holds no tokenizer. {remedy}")
        if self._tokenizer.eos_token_id is None:
            raise RecipeError(f"The tokenizer of {key}={name} has no token to end a document with. {remedy}")
        self.end_id: int = self._tokenizer.eos_token_id

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, verbose=False)
        return ids[:-1] if ids[-1:] == [self.end_id] else ids

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self.vocab_size]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))


def load_tokenizer(recipe: Recipe) -> Tokenizer:
    """The recipe's tokenizer if it names one, or else the pretrained model's, or else bytes."""
    name = recipe.data.tokenizer
    if name is None and recipe.model.pretrained is not None:
        return PretrainedTokenizer(recipe.model.pretrained, "model.pretrained")
    if name is None or name == BYTE_TOKENIZER:
        return ByteTokenizer()
    if name.startswith("builtin:"):
        raise RecipeError(unknown_name_message("data.tokenizer", name, [BYTE_TOKENIZER]))
    return PretrainedTokenizer(name, "data.tokenizer")
