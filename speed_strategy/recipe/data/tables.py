"""The rows of CSV, Parquet and Arrow files, one at a time, as the records that JSON would give."""

import csv
import datetime
import itertools
import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speed_strategy.recipe.data.json_records import LONGEST_RECORD, Line
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.text import open_text, require_utf8

INSTALL = "Install it with: pip install 'speed-strategy[recipes]'"
_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)\W*', re.IGNORECASE)
_QUOTING = "Put a cell in double quotes if it has a quote, a delimiter or a line break, and double the quotes in it."
_BATCH = 128


def read_csv(path: Path, key: str) -> Iterator[Line]:
    """Every cell is text. pyarrow's reader would take a quote that is never closed for one cell with all later rows."""
    names: list[str] = []
    for where, cells in _rows(path, key):
        if not names:
            names = [cell.strip() for cell in cells]
            for name in (name for place, name in enumerate(names) if name and name in names[:place]):
                raise RecipeError(f"{where}: two columns have the heading {name!r}. Rename one.")
        elif len(cells) != len(names):
            raise RecipeError(
                f"{where}: it has {len(cells)} cells, and the first row, which must name the columns, has "
                f"{len(names)}. {_QUOTING}"
            )
        elif not any(names[1:]) and any(cells[1:]):
            raise RecipeError(f"{where}: only its first cell has a heading. Remove any title above the headings.")
        # Files that were joined with `cat` have their headings where each began.
        elif cells != names or len(names) == 1:
            columns = enumerate(zip(names, cells, strict=True), start=1)
            yield Line(where, {name or f"column {place}": cell for place, (name, cell) in columns if name or cell})


def _rows(path: Path, key: str) -> Iterator[tuple[str, list[str]]]:
    """Those that aren't blank, each after its place."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    with open_text(path, key) as file:
        lines = (require_utf8(text, path, number, key) for number, text in enumerate(file, start=1))
        start = [next(lines, "")]
        while start[-1].isspace():
            start.append(next(lines, ""))
        if named := _SEPARATOR_LINE.fullmatch(start[-1]):
            delimiter, start[-1] = named[1], "\n"
        else:
            choices = "\t" * (".tsv" in path.name.lower()) + _DELIMITERS
            delimiter = max(choices, key=lambda each: len(next(csv.reader(start[-1:], delimiter=each))))
        reader = csv.reader(itertools.chain(start, lines), delimiter=delimiter, strict=True)
        for row in itertools.count(1):
            line = reader.line_num + 1
            where = f"{path}, row {row}" + f" (line {line})" * (line != row)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise RecipeError(f"{where}: a quote is out of place or never closed ({error}). {_QUOTING}") from error
            if cells is None:
                return
            if any(map(str.strip, cells)):
                yield where, cells


def read_parquet(path: Path, key: str) -> Iterator[Line]:
    with blame(f"{path} needs pyarrow", INSTALL):
        import pyarrow.parquet

    def batches() -> Iterator[Any]:
        # Without a buffer, a whole group of rows is read at once, and a file may be one group.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(_BATCH, use_threads=False)

    return _records(batches(), path, key)


def read_arrow(path: Path, key: str) -> Iterator[Line]:
    """Arrow's stream format, which `datasets` writes, or its file format, which is Feather."""
    with blame(f"{path} needs pyarrow", INSTALL):
        import pyarrow

    def batches() -> Iterator[Any]:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[:6] == b"ARROW1":
            reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stored = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))
        for batch in stored:
            for start in range(0, len(batch), _BATCH):
                yield batch.slice(start, _BATCH)
                # A file may be one batch. The pages that were read would count as this process's memory.
                if hasattr(mmap, "MADV_DONTNEED"):
                    mapped.madvise(mmap.MADV_DONTNEED)

    return _records(batches(), path, key)


def _records(batches: Iterator[Any], path: Path, key: str) -> Iterator[Line]:
    number = 1
    while True:
        with blame(f"{path}, from row {number}: cannot read {key}", "Download or write the file again."):
            if (batch := next(batches, None)) is None:
                return
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            rows = [{name: _cell(row[name], kinds[name]) for name in row} for row in batch.to_pylist()]
        for fields in rows:
            yield Line(f"{path}, row {number}", fields)
            number += 1


def _cell(value: Any, kind: Any) -> Any:
    """A whole number or a date has one spelling. The text that a float or a time was made of is lost."""
    value = _plain(value, kind)
    return str(value) if type(value) in (int, datetime.date) else value


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        # Arrow gives each object the keys of all the others in its column, and a template would write them.
        return {name: _plain(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {name: _plain(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    # `datasets` keeps values of mixed types as JSON.
    return json.loads(value) if value and getattr(kind, "extension_name", None) == "arrow.json" else value
