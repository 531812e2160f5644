"""A recipe's data, from its files to the sequences for training and validation."""

from speed_strategy.recipe.documents import read_documents
from speed_strategy.recipe.packing import Sequences, pack
from speed_strategy.recipe.schema import Recipe
from speed_strategy.recipe.tokenizer import Tokenizer


def load_sequences(recipe: Recipe, tokenizer: Tokenizer) -> Sequences:
    return pack(read_documents(recipe.data), tokenizer, recipe.data)
