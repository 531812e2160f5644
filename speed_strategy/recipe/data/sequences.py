"""A recipe's data, from its files to the sequences for training and validation."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.data import DataSection
from speed_strategy.recipe.config.schema import Recipe
from speed_strategy.recipe.data.cache import Corpus, Omissions, cached_corpus
from speed_strategy.recipe.data.chat.dialogues import chat_template, encode_dialogues, holds_dialogues
from speed_strategy.recipe.data.chat.fields import unused_fields
from speed_strategy.recipe.data.chat.template import Template
from speed_strategy.recipe.data.documents import BUILT_IN, holds_records, read_documents, require_no_table, suffix_of
from speed_strategy.recipe.data.fingerprint import DataRecord, record_of
from speed_strategy.recipe.data.json_records import Line
from speed_strategy.recipe.data.mixing import counts_by_weight, mix
from speed_strategy.recipe.data.packing import Rows, join_examples, join_in_order, pack
from speed_strategy.recipe.data.sources import Part, find_parts, require_no_repeats, without
from speed_strategy.recipe.data.tokenizer import Encoded, Tokenizer, encode_documents
from speed_strategy.recipe.errors import RecipeError


@dataclass(frozen=True)
class Sequences:
    """
    Attributes:
        template: The chat template that the data went through, if any.
        omitted: Lines that say what was cut, left out or repeated.
        in_order: Whether examples are packed in the order of their files, and not by best fit.
    """

    train: Rows
    validation: Rows
    template: Template | None
    omitted: list[str]
    in_order: bool = False

    def record(self) -> DataRecord:
        train, validation = self.train.corpus, self.validation.corpus
        return record_of([train] if validation is train else [train, validation], self.train.digest(), self.in_order)

    def describe(self) -> str:
        text = f"{self.train.count_tokens():,} tokens for training"
        if self.train.corpus.targets is not None:
            text += f" ({self.train.count_targets():,} in answers)"
        return f"{text} and {self.validation.count_tokens():,} for validation"


@dataclass(frozen=True)
class Split:
    """The rows of each source for training, and those for validation, before they are mixed and packed."""

    sources: list[Part]
    train: list[Rows]
    validation: list[Rows]
    template: Template | None
    notes: list[str]

    def sequences(self, data: DataSection, in_order: bool = False) -> Sequences:
        counts = counts_by_weight(list(map(len, self.train)), [part.weight or 1 for part in self.sources])
        notes = list(self.notes)
        for part, rows, count in zip(self.sources, self.train, counts, strict=True):
            if part.weight:
                share = f"{count / sum(counts):.1%} of an epoch, in {count / len(rows):,.2f} passes over its"
                notes.append(
                    f"In {part.name}: {share} {len(rows):,} {'pairs' if rows.pairs else 'examples'} for training"
                )
        train = _joined(data, self.train, counts, in_order)
        return Sequences(train, _joined(data, self.validation), self.template, notes, in_order)


def _joined(data: DataSection, parts: list[Rows], counts: list[int] | None = None, in_order: bool = False) -> Rows:
    """Only after the split, or a small file would fill one sequence and leave none to hold out."""
    rows = mix(parts, counts or list(map(len, parts)))
    if not data.packing or rows.runs_on or rows.pairs:
        return rows
    return (join_in_order if in_order else join_examples)(rows, data.sequence_length)


def load_sequences(recipe: Recipe, tokenizer: Tokenizer) -> Sequences:
    """Without the select section."""
    return load_split(recipe, tokenizer).sequences(recipe.data)


def load_split(recipe: Recipe, tokenizer: Tokenizer) -> Split:
    """Every rank calls this. Only one tokenises, and none if an earlier run has."""
    data, parts = recipe.data, find_parts(recipe.data.path, "data.path")
    if data.validation_path is None:
        require_no_repeats(parts)
        reader = _Reader(recipe, tokenizer, parts)
        train, validation = [], []
        for rows in reader.rows(parts, "data.path", least=2):
            held_out = min(max(round(len(rows) * data.validation_fraction), 1), len(rows) - 1)
            train.append(rows.span(0, len(rows) - held_out))
            validation.append(rows.span(len(rows) - held_out, len(rows)))
    else:
        held = find_parts(data.validation_path, "data.validation_path", evaluates=True)
        parts = [without(part, held) for part in parts]
        held = [without(part, parts) for part in held]  # So that the training files are not listed as unused.
        reader = _Reader(recipe, tokenizer, parts)
        train, validation = reader.rows(parts, "data.path", least=1), reader.rows(held, "data.validation_path", least=1)
    return Split(parts, train, validation, reader.template, reader.notes)


def load_evaluation(recipe: Recipe, tokenizer: Tokenizer) -> Sequences:
    """All of data.path, with nothing held out and no weights, as both `train` and `validation`."""
    parts = find_parts(recipe.data.path, "data.path", evaluates=True)
    reader = _Reader(recipe, tokenizer, parts, evaluates=True)
    rows = _joined(recipe.data, reader.rows(parts, "data.path", least=1))
    return Sequences(rows, rows, reader.template, reader.notes)


class _Reader:
    """Makes rows of files, as what `training` holds: text, dialogues, or some of each."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, training: list[Part], evaluates: bool = False) -> None:
        self._data, self._tokenizer, self._pairs = recipe.data, tokenizer, recipe.objective.name == "dpo"
        self._cache = Path(recipe.data.cache_dir or Path(recipe.output_dir, "tokens"))
        kinds = {
            self._pairs or holds_dialogues(recipe.data, part.files[0], "data.path", evaluates or bool(part.weight))
            for part in training
        }
        self._has_dialogues, self._has_text = True in kinds, False in kinds
        self.template = chat_template(recipe.data.chat_template, tokenizer) if self._has_dialogues else None
        self.notes: list[str] = []

    def rows(self, parts: list[Part], key: str, least: int) -> list[Rows]:
        """Those of each part, all in one corpus."""
        data, found = self._data, []
        is_mixed = self._has_dialogues and self._has_text
        kinds = [holds_dialogues(data, part.files[0], key, True) if is_mixed else self._has_dialogues for part in parts]
        corpus = self._corpus(parts, kinds, key)
        for number, (part, dialogues) in enumerate(zip(parts, kinds, strict=True)):
            own, start = corpus.part(number)
            own = own if dialogues else replace(own, targets=None)
            runs_on = data.packing and not (is_mixed or data.separate_documents)
            rows = pack(own, data.sequence_length, runs_on, self._pairs)
            _require_enough(rows, least, part.name, key, data.sequence_length)
            notes = [*_omitted(rows, data.sequence_length), *_unread(list(part.unread.values()))]
            self.notes += [f"In {part.name if part.weight else key}: {note}" for note in notes]
            found.append(replace(rows, corpus=corpus, starts=rows.starts + start))
        self.notes += [f"In {key}: {note}" for note in corpus.omissions.describe()]
        return found

    def _corpus(self, parts: list[Part], kinds: list[bool], key: str) -> Corpus:
        data, tokenizer = self._data, self._tokenizer
        files = [path for part in parts for path in part.files if path != BUILT_IN]
        names = [
            [platform.python_version() if path == BUILT_IN else suffix_of(path) for path in p.files] for p in parts
        ]
        chats = [data.messages_field, data.prompt_field, data.response_field, self.template, tokenizer.escaped_in_chats]
        chats.append("sequels")  # Raising FORMAT for these would have all plain text tokenised again too.
        fields = [data.ignore_fields, self._has_dialogues and chats, not all(kinds) and [data.text_field, data.format]]
        settings = [names, kinds, self._pairs, fields, tokenizer.identity()]
        encoders = (partial(self._encode, part.files, kind, key) for part, kind in zip(parts, kinds, strict=True))
        return cached_corpus(self._cache, files, settings, tokenizer.vocab_size, *encoders)

    def _encode(self, files: list[Path], dialogues: bool, key: str, omissions: Omissions) -> Iterator[Encoded]:
        data = self._data

        def check(line: Line) -> None:
            if data.text_field not in line.fields:
                raise line.error(
                    f"{unknown_name_message('data.text_field', data.text_field, line.fields)} For prompts with "
                    "answers, set data.prompt_field and data.response_field."
                )
            omissions.add_fields(unused_fields(line, [data.text_field], data))

        for path in files:
            if path != BUILT_IN:
                require_no_table(path, key, by_contents=data.format != "text" and not holds_records(path))
        if dialogues:
            return encode_dialogues(files, data, self.template, self._tokenizer, key, omissions, self._pairs)
        pieces = encode_documents(read_documents(files, data.text_field, key, check), self._tokenizer)
        if self._has_dialogues:
            return (replace(piece, targets=np.ones(len(piece.ids), bool)) for piece in pieces)
        return pieces


def _require_enough(rows: Rows, least: int, name: str, key: str, length: int) -> None:
    if not len(rows.corpus.ids):
        raise RecipeError(f"{name} holds no text. Set {key} to a file that does.")
    if len(rows) >= least:
        return
    if rows.unanswered:
        raise RecipeError(
            f"In {rows.unanswered:,} of the {len(rows) + rows.unanswered:,} examples of {name}, the answer starts "
            f"after data.sequence_length={length} tokens, which leaves too few. Raise data.sequence_length."
        )
    if rows.corpus.targets is not None:
        raise RecipeError(f"{name} has only one example, and training and validation need one each. Add more.")
    needed = "training and validation need a sequence each" if least == 2 else "that fills no sequence"
    raise RecipeError(
        f"{name} is too short: it has {len(rows.corpus.ids)} tokens, and {needed}. "
        f"Give {key} more text, or lower data.sequence_length."
    )


def _omitted(rows: Rows, length: int) -> list[str]:
    corpus, notes = rows.corpus, []
    examples = f"of {len(corpus.ends) // 2:,} pairs" if rows.pairs else f"of {len(corpus.ends):,} examples"
    if rows.shortened:
        notes.append(f"{rows.shortened:,} {examples} cut short")
    if rows.unanswered:
        notes.append(f"{rows.unanswered:,} {examples} left out, whose answers start too late")
    if lost := len(corpus.ids) - rows.count_tokens():
        notes.append(f"{lost:,} of {len(corpus.ids):,} tokens don't fit into sequences of {length:,}")
    return notes


def _unread(names: list[str]) -> list[str]:
    more = f", and {len(names) - 5:,} more" * (len(names) > 5)
    return [f"files not used: {', '.join(names[:5])}{more}"] if names else []
