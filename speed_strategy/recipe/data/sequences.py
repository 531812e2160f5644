"""A recipe's data, from its files to the sequences for training and validation."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.cache import Corpus, Omissions, cached_corpus
from speed_strategy.recipe.data.chat.dialogues import chat_template, encode_dialogues, holds_dialogues
from speed_strategy.recipe.data.chat.fields import unused_fields
from speed_strategy.recipe.data.chat.template import Template
from speed_strategy.recipe.data.documents import BUILT_IN, find_files, is_json_lines, read_documents, require_no_table
from speed_strategy.recipe.data.fingerprint import DataRecord, record_of
from speed_strategy.recipe.data.json_records import Line
from speed_strategy.recipe.data.packing import Rows, join_examples, pack
from speed_strategy.recipe.data.tokenizer import Encoded, Tokenizer, encode_documents
from speed_strategy.recipe.errors import RecipeError


@dataclass(frozen=True)
class Sequences:
    """
    Attributes:
        template: The chat template that the data went through, if any.
        omitted: Lines that say what was cut or left out.
    """

    train: Rows
    validation: Rows
    template: Template | None
    omitted: list[str]

    def record(self) -> DataRecord:
        train, validation = self.train.corpus, self.validation.corpus
        return record_of([train] if validation is train else [train, validation])

    def describe(self) -> str:
        text = f"{self.train.count_tokens():,} tokens for training"
        if self.train.corpus.targets is not None:
            text += f" ({self.train.count_targets():,} in answers)"
        return f"{text} and {self.validation.count_tokens():,} for validation"


def load_sequences(recipe: Recipe, tokenizer: Tokenizer) -> Sequences:
    """Every rank calls this. Only one tokenises, and none if an earlier run has."""
    return _load(recipe, tokenizer, whole=False)


def load_evaluation(recipe: Recipe, tokenizer: Tokenizer) -> Sequences:
    """All of data.path, with nothing held out and no weights, as both `train` and `validation`."""
    return _load(recipe, tokenizer, whole=True)


def _load(recipe: Recipe, tokenizer: Tokenizer, whole: bool) -> Sequences:
    data, pairs = recipe.data, recipe.objective.name == "dpo"
    dialogues = pairs or holds_dialogues(data)
    template = chat_template(data.chat_template, tokenizer) if dialogues else None
    omitted: list[str] = []

    def rows_of(files: list[Path], key: str, least: int) -> Rows:
        corpus = _corpus(recipe, files, key, tokenizer, dialogues, template)
        rows, name = pack(corpus, data.sequence_length, data.packing, pairs), files[0] if len(files) == 1 else key
        if not len(corpus.ids):
            raise RecipeError(f"{name} holds no text. Set {key} to a file that does.")
        if len(rows) < least and rows.unanswered:
            raise RecipeError(
                f"In {rows.unanswered:,} of the {len(rows) + rows.unanswered:,} examples of {name}, the answer "
                f"starts after data.sequence_length={data.sequence_length} tokens, which leaves too few. "
                "Raise data.sequence_length."
            )
        if len(rows) < least and dialogues:
            raise RecipeError(f"{name} has only one example, and training and validation need one each. Add more.")
        if len(rows) < least:
            needed = "training and validation need a sequence each" if least == 2 else "that fills no sequence"
            raise RecipeError(
                f"{name} is too short: it has {len(corpus.ids)} tokens, and {needed}. "
                f"Give {key} more text, or lower data.sequence_length."
            )
        omitted.extend(f"In {key}: {note}" for note in _omitted(rows, data.sequence_length))
        return rows

    files = find_files(data.path, "data.path")
    if whole:
        train = validation = rows_of(files, "data.path", least=1)
    elif data.validation_path is None:
        rows = rows_of(files, "data.path", least=2)
        held_out = min(max(round(len(rows) * data.validation_fraction), 1), len(rows) - 1)
        train, validation = rows.span(0, len(rows) - held_out), rows.span(len(rows) - held_out, len(rows))
    else:
        held_files = find_files(data.validation_path, "data.validation_path")
        train = rows_of(_without(files, held_files), "data.path", least=1)
        validation = rows_of(held_files, "data.validation_path", least=1)
    if dialogues and data.packing and not pairs:
        # Only after the split, or a small file would fill one sequence and leave none to hold out.
        train, validation = (join_examples(part, data.sequence_length) for part in (train, validation))
    return Sequences(train, validation, template, omitted)


def _without(files: list[Path], held_out: list[Path]) -> list[Path]:
    """The validation file is often in the folder of the training files."""
    real = {os.path.realpath(path) for path in held_out}
    if kept := [path for path in files if os.path.realpath(path) not in real]:
        return kept
    raise RecipeError("data.validation_path has all the files of data.path. Name others, or leave it out.")


def _corpus(
    recipe: Recipe, files: list[Path], key: str, tokenizer: Tokenizer, dialogues: bool, template: Template | None
) -> Corpus:
    data, on_disk = recipe.data, [path for path in files if path != BUILT_IN]

    pairs = recipe.objective.name == "dpo"

    def encode(omissions: Omissions) -> Iterator[Encoded]:
        def check(line: Line) -> None:
            omissions.add_fields(unused_fields(line, [data.text_field], data))

        for path in on_disk:
            require_no_table(path, key, by_contents=data.format == "auto" and not is_json_lines(path))
        if dialogues:
            return encode_dialogues(files, data, template, tokenizer, key, omissions, pairs)
        return encode_documents(read_documents(files, data.text_field, key, check), tokenizer)

    kinds = [platform.python_version() if path == BUILT_IN else is_json_lines(path) for path in files]
    chats = [data.messages_field, data.prompt_field, data.response_field, template, tokenizer.escaped_in_chats, pairs]
    fields = [data.ignore_fields, chats if dialogues else [data.text_field, data.format]]
    cache = Path(data.cache_dir or Path(recipe.output_dir, "tokens"))
    return cached_corpus(cache, on_disk, [kinds, fields, tokenizer.identity()], tokenizer.vocab_size, encode)


def _omitted(rows: Rows, length: int) -> list[str]:
    corpus, notes = rows.corpus, []
    examples = f"of {len(corpus.ends) // 2:,} pairs" if rows.pairs else f"of {len(corpus.ends):,} examples"
    lost = len(corpus.ids) - rows.count_tokens()
    if rows.shortened:
        notes.append(f"{rows.shortened:,} {examples} cut short")
    if rows.unanswered:
        notes.append(f"{rows.unanswered:,} {examples} left out, whose answers start too late")
    if lost:
        notes.append(f"{lost:,} of {len(corpus.ids):,} tokens don't fit into sequences of {length:,}")
    return notes + corpus.omissions.describe()
