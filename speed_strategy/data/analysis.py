"""A metric's folder, in DeepSpeed's layout: writing it, and opening it with its contents checked."""

import json
import os
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from speed_strategy.config import unknown_name_message
from speed_strategy.data.fingerprint import Fingerprint, to_numpy
from speed_strategy.data.rows import AmbiguousDtypeError, IndexedDataset, narrowest, write_rows

StrPath = str | os.PathLike[str]

FORMAT_VERSION = 1
_RECORD = "analysis.json"
_TOTAL = "metric_value"
_PER_SAMPLE = ("sample_to_metric", "index_to_metric", "index_to_sample", "index_to_sample_percentile_merged")


@dataclass(frozen=True, kw_only=True, eq=False)
class Metric:
    """A stored per-sample metric. `values[order]` ascends, and `order` holds each of 0 to N-1 once.

    Both are read-only and have the stored dtypes, which may be as narrow as uint8: widen them before arithmetic.

    Attributes:
        values: Each sample's value.
        order: The samples' ids, in ascending order of value.
    """

    name: str
    folder: Path
    values: np.ndarray
    order: np.ndarray
    fingerprint: Fingerprint | None = field(repr=False)
    reordered: bool = field(repr=False)

    def check(self, dataset: Any) -> None:
        """Raise ValueError if this is the analysis of another dataset. For DeepSpeed's, only the length is known."""
        if len(dataset) != len(self.values):
            cause: str | None = f"it covers {len(self.values):,} samples, and this dataset has {len(dataset):,}"
        else:
            cause = self.fingerprint.difference(dataset) if self.fingerprint else None
        if cause:
            other_way = ", or give the one that its sample ids index" if self.reordered else ""
            raise ValueError(
                f"The analysis in {self.folder} is of a different dataset: {cause}. Analyse this dataset{other_way}."
            )


@dataclass(frozen=True, kw_only=True)
class _Record:
    """The one file that we add to DeepSpeed's: what was analysed, and the checksums of the results.

    Attributes:
        source: A hash of the dataset and the metric's settings, by which a second run knows its own result.
        dataset: The fingerprint of the dataset that the ids index.
        checksums: The CRC-32 of each `.bin` file, by the end of its name.
    """

    source: str | None
    dataset: Fingerprint | None
    checksums: dict[str, int]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "_Record | None":
        """None if there is none, as in DeepSpeed's analyses."""
        try:
            fields = json.loads(path.read_text(encoding="utf-8-sig"))
            if fields["format_version"] <= FORMAT_VERSION:
                dataset = fields["dataset"] and Fingerprint(**fields["dataset"])
                return cls(source=fields["source"], dataset=dataset, checksums=dict(fields["checksums"]))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is truncated or damaged ({error!r}). Run the analysis again.") from error
        raise NewerFormatError(
            f"{path} has format version {fields['format_version']}, but this speed-strategy reads only up to "
            f"{FORMAT_VERSION}. Upgrade speed-strategy, or analyse into another folder."
        )


class NewerFormatError(ValueError):
    """An analysis in a newer format. Unlike a damaged one, it is never overwritten."""


@contextmanager
def _ignoring_damage() -> Iterator[None]:
    """Ignore a damaged or missing analysis, which is about to be computed again."""
    try:
        yield
    except NewerFormatError:
        raise
    except (ValueError, FileNotFoundError):
        pass


def checksum(flat: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(flat).data)


def open_metric(save_path: StrPath, name: str) -> Metric:
    """Open a per-sample metric that `DataAnalyzer` wrote under `save_path`, ours or DeepSpeed's."""
    folder = _existing_folder(save_path, name, _PER_SAMPLE[0])
    record, (by_position, distinct, ids) = _open(folder, _PER_SAMPLE[:3])
    values, order, count = by_position.flat, ids.flat, len(by_position)
    if not count or len(values) != count or len(order) != count or len(distinct.flat) != len(ids):
        raise ValueError(
            f"The files in {folder} don't belong together: they have {len(values):,} values and {len(order):,} ids "
            f"for {count:,} samples. Run the analysis again."
        )
    require_finite(values, name)
    ascending = np.repeat(distinct.flat, ids.lengths)
    if np.any(ascending[1:] < ascending[:-1]):
        raise ValueError(f"The values in {distinct.prefix}.bin don't ascend: it is damaged. Run the analysis again.")

    reordered = False
    if not _is_permutation(order):
        if record is None:
            warnings.warn(
                f"The sample ids in {ids.prefix}.bin are corrupt: they aren't each of 0 to {count - 1} once. DeepSpeed "
                "writes such ids when batches are dicts or tuples. The order is rebuilt from the samples' values.",
                stacklevel=2,
            )
        order = np.argsort(values, kind="stable")
    elif not np.array_equal(values[order], ascending):
        # `sample_indices` or an `index` field numbered the samples, and sample_to_metric takes no notice of those.
        if not np.array_equal(np.sort(values), ascending):
            raise ValueError(f"The files in {folder} disagree about the values of {name!r}. Run the analysis again.")
        values, reordered = np.empty_like(ascending), True
        values[order] = ascending
    fingerprint = record.dataset if record else None
    return Metric(name=name, folder=folder, values=values, order=order, fingerprint=fingerprint, reordered=reordered)


def open_total(save_path: StrPath, name: str) -> np.ndarray:
    """The flattened sum of an accumulated metric, as int64 or float64."""
    _, (total,) = _open(_existing_folder(save_path, name, _TOTAL), (_TOTAL,))
    return total[0].numpy()


def write_metric(
    save_path: StrPath,
    name: str,
    values: Any,
    *,
    ids: np.ndarray | None = None,
    fingerprint: Fingerprint | None = None,
    source: str | None = None,
) -> None:
    """Store a value for each position of a dataset. The samples' ids are `ids`, or else their positions."""
    values = to_numpy(values)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"Metric {name!r} needs one number for each sample, but is {values.dtype}{list(values.shape)}."
        )
    require_finite(values, name)
    values = narrowest(values)
    positions = _stable_order(values)
    ascending = values[positions]
    starts = np.concatenate([[0], np.flatnonzero(ascending[1:] != ascending[:-1]) + 1])
    order = narrowest(positions if ids is None else ids[positions], len(values) - 1)
    if fingerprint and ids is not None and _is_permutation(ids) and np.any(ids[1:] < ids[:-1]):
        fingerprint = fingerprint.moved_to(ids)
    contents = [
        (values, None),
        (ascending[starts], None),
        (order, np.diff(starts, append=len(order))),
        (order, np.diff(starts[:: max(1, len(starts) // 100)], append=len(order))),
    ]
    _publish(metric_folder(save_path, name), dict(zip(_PER_SAMPLE, contents, strict=True)), fingerprint, source)


def write_total(save_path: StrPath, name: str, total: np.ndarray, *, source: str | None = None) -> None:
    contents = narrowest(total.reshape(-1)), np.array([total.size])
    _publish(metric_folder(save_path, name), {_TOTAL: contents}, None, source)


@contextmanager
def replacing_results(save_path: StrPath) -> Iterator[None]:
    """For other code that may write analyses there. Our record of a result that it replaces is no longer true."""

    def times(record: Path) -> dict[Path, int]:
        paths = (_path(record.parent, f"{suffix}.bin") for suffix in (_TOTAL, *_PER_SAMPLE))
        return {path: path.stat().st_mtime_ns for path in paths if path.exists()}

    before = {record: times(record) for record in Path(save_path).glob(f"*/*_{_RECORD}")}
    yield
    for record, written in before.items():
        if times(record) != written:
            record.unlink(missing_ok=True)


def stored_source(save_path: StrPath, name: str) -> str | None:
    """What the analysis there was made from, if it is ours and undamaged."""
    folder = metric_folder(save_path, name)
    with _ignoring_damage():
        record = _Record.read(_path(folder, _RECORD))
        if record:
            _open(folder, tuple(record.checksums))
            return record.source
    return None


def metric_folder(save_path: StrPath, name: str) -> Path:
    if not isinstance(name, str) or not name.strip(". ") or re.search(r'[<>:"/\\|?*\x00-\x1f]', name):
        raise ValueError(f"A metric's name is also its folder's, which {name!r} can't be. Choose one like 'seqlen'.")
    return Path(save_path, name)


def require_finite(values: np.ndarray, name: str, first_position: int = 0) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        row = int(finite.argmin())
        raise ValueError(
            f"Metric {name!r} is {'NaN' if np.isnan(values[row]) else 'infinite'} for sample {first_position + row}. "
            "Make it a finite number, or take the sample out of the dataset."
        )


def _path(folder: Path, suffix: str) -> Path:
    return folder / f"{folder.name}_{suffix}"


def _existing_folder(save_path: StrPath, name: str, suffix: str) -> Path:
    folder = metric_folder(save_path, name)
    if _path(folder, f"{suffix}.idx").exists():
        return folder
    # A later format may have other files.
    _Record.read(_path(folder, _RECORD))
    if suffix != _TOTAL and _path(folder, f"{_TOTAL}.idx").exists():
        raise ValueError(f"Metric {name!r} in {save_path} is a sum over the dataset, with no value for each sample.")
    if suffix == _TOTAL and _path(folder, f"{_PER_SAMPLE[0]}.idx").exists():
        raise ValueError(f"Metric {name!r} in {save_path} has a value for each sample, and no sum. Use open_metric.")
    if folder.is_dir():
        raise FileNotFoundError(f"The analysis in {folder} is unfinished: it has no {suffix} index. Run it again.")
    if Path(save_path, f"{name}_{suffix}.idx").exists():
        raise FileNotFoundError(f"{save_path} is the folder of metric {name!r} itself. Give the folder that holds it.")
    names = [path.parent.name for path in Path(save_path).glob(f"*/*_{suffix}.idx")]
    remedy = unknown_name_message("metric", name, names) if names else "Run DataAnalyzer or `speed analyze` first."
    raise FileNotFoundError(f"{save_path} holds no analysis of {name!r}. {remedy}")


def _open(folder: Path, suffixes: tuple[str, ...]) -> tuple[_Record | None, list[IndexedDataset]]:
    record = _Record.read(_path(folder, _RECORD))
    files = [open_rows(_path(folder, suffix)) for suffix in suffixes]
    for suffix, file in zip(suffixes, files, strict=True):
        if record and record.checksums.get(suffix) != checksum(file.flat):
            raise ValueError(
                f"{file.prefix}.bin is not the file that was written: it is damaged, or its writing was cut short. "
                f"Run the analysis again. If DeepSpeed has written it since, delete {_path(folder, _RECORD).name}."
            )
    return record, files


def open_rows(prefix: Path) -> IndexedDataset:
    try:
        return IndexedDataset(prefix)
    except AmbiguousDtypeError:
        # No analyzer writes float32.
        return IndexedDataset(prefix, np.uint32)


def _publish(folder: Path, contents: dict[str, Any], fingerprint: Fingerprint | None, source: str | None) -> None:
    with _ignoring_damage():
        _Record.read(_path(folder, _RECORD))
    folder.mkdir(parents=True, exist_ok=True)
    _require_closed(folder)
    checksums = {suffix: checksum(flat) for suffix, (flat, _) in contents.items()}
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as staging:
        for suffix, (flat, lengths) in contents.items():
            write_rows(Path(staging, suffix), flat, lengths)
        _Record(source=source, dataset=fingerprint, checksums=checksums).write(Path(staging, _RECORD))
        # The record goes first: after a kill between two renames, its checksums expose the mixture.
        for suffix in (_RECORD, *(f"{suffix}.{end}" for suffix in contents for end in ("bin", "idx"))):
            Path(staging, suffix).replace(_path(folder, suffix))
    for suffix in {_TOTAL, *_PER_SAMPLE} - contents.keys():
        for end in ("idx", "bin"):
            _path(folder, f"{suffix}.{end}").unlink(missing_ok=True)


def _require_closed(folder: Path) -> None:
    """Windows replaces no file that is open. Finding that out halfway would leave neither analysis."""
    if sys.platform != "win32":
        return
    for path in (_path(folder, f"{suffix}.{end}") for suffix in (_TOTAL, *_PER_SAMPLE) for end in ("bin", "idx")):
        try:
            if path.exists():
                path.replace(path)
        except PermissionError as error:
            raise PermissionError(
                f"{path} is in use, so Windows can't replace it. End the run that reads this analysis, or choose "
                "another folder. The analysis there is unchanged."
            ) from error


def _stable_order(values: np.ndarray) -> np.ndarray:
    """NumPy's stable sort is linear for 16 bits or fewer, so wider integers go through it 16 bits at a time."""
    if values.dtype.kind == "f" or values.itemsize <= 2:
        return np.argsort(values, kind="stable")
    keys = (values - values.min()).view(f"<u{values.itemsize}")
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    for shift in range(16, int(keys.max()).bit_length(), 16):
        order = order[np.argsort((keys >> shift).astype(np.uint16)[order], kind="stable")]
    return order


def _is_permutation(ids: np.ndarray) -> bool:
    if ids.dtype.kind == "f" or ids.min() < 0 or int(ids.max()) >= len(ids):
        return False
    seen = np.zeros(len(ids), bool)
    seen[ids] = True
    return bool(seen.all())
