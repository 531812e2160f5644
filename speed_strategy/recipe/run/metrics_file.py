"""A run's metrics.csv: one row for a step, and a column for each metric that any row has."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from speed_strategy.checkpoint.location import Location
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.text import read_text


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Of an interrupted run's rows, those up to `last_step` stay: the later steps are about to be taken again."""
        self.path = path
        self.rows: dict[int, dict[str, float]] = _read(path, last_step) if path.exists() else {}
        self._columns = dict.fromkeys(name for row in self.rows.values() for name in row)
        self._file_is_current = False

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = {_as_text(name): value for name, value in metrics.items() if name != "step"}
        appends = self._file_is_current and step not in self.rows and metrics.keys() <= self._columns.keys()
        self.rows.setdefault(step, {}).update(metrics)
        self._columns |= dict.fromkeys(metrics)
        self._file_is_current = False
        if appends:
            with self.path.open("ab") as file:
                file.write(_encoded([self._cells(step)]))
        else:
            # This fails at once if a spreadsheet holds the file, where replacing it would wait.
            self.path.open("ab").close()
            with replacing(Location.of(self.path)) as sink:
                sink.write(_encoded([["step", *self._columns], *map(self._cells, self.rows)]))
        self._file_is_current = True

    def _cells(self, step: int) -> list[str]:
        row = self.rows[step]
        return [str(step), *(_number(row[name]) if name in row else "" for name in self._columns)]


def _number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 2**53 else f"{value:.9g}"


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _encoded(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _read(path: Path, last_step: int) -> dict[int, dict[str, float]]:
    # A kill may have cut the last line short.
    lines = csv.DictReader(io.StringIO(read_text(path, "the run's metrics").rpartition("\n")[0]))
    try:
        rows = {int(row.pop("step")): {name: float(cell) for name, cell in row.items() if cell} for row in lines}
    except (ValueError, TypeError, KeyError, csv.Error) as error:
        raise RecipeError(
            f"{path}, line {lines.line_num}: this is not a step with numbers. Correct it, or move the file away."
        ) from error
    return {step: row for step, row in rows.items() if step <= last_step}
