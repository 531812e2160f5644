"""The one file that we keep beside DeepSpeed's: what was analysed, and the checksums of the results."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from speed_strategy.data.fingerprint import Fingerprint

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """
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
    def read(cls, path: Path) -> "Record | None":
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
    """Unlike a damaged analysis, such a one is not written over."""


@contextmanager
def ignoring_damage() -> Iterator[None]:
    """For a look at an analysis that is about to be made anew."""
    try:
        yield
    except NewerFormatError:
        raise
    except (ValueError, FileNotFoundError):
        pass


def checksum(flat: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(flat).data)
