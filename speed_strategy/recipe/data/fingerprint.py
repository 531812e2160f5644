"""What a checkpoint keeps of a run's data, so that `resume=true` notices when that has changed."""

from collections.abc import Sequence
from typing import TypedDict

from speed_strategy.recipe.data.cache import FORMAT, Corpus

DATA_KEY = "data_record"


class DataRecord(TypedDict):
    """The cache folder's name can't serve, since a new version of transformers may change it for the same tokens.

    Attributes:
        files: In the order that they are read.
        hashes: Those of their contents.
        tokens: How many they gave.
        format: That of the token cache. Another one may give other tokens for the same data.
        rows: The digest of the training sequences, which a position in the data counts.
        in_order: Whether their examples are packed in the files' order. They were if a record lacks this and `rows`.
    """

    files: list[str]
    hashes: list[str]
    tokens: int
    format: int
    rows: str
    in_order: bool


def record_of(corpora: Sequence[Corpus], rows: str = "", in_order: bool = False) -> DataRecord:
    sources = [source for corpus in corpora for source in corpus.sources]
    return DataRecord(
        files=[name for name, _ in sources],
        hashes=[digest for _, digest in sources],
        tokens=sum(len(corpus.ids) for corpus in corpora),
        format=FORMAT,
        rows=rows,
        in_order=in_order,
    )


def difference(old: DataRecord, new: DataRecord) -> str | None:
    """How the data has changed, in words. A file may be renamed or rewritten with the same bytes."""
    if old["hashes"] == new["hashes"]:
        if old["tokens"] == new["tokens"] or old.get("format") != new["format"]:
            return None
        return (
            f"it gives {new['tokens']:,} tokens and gave {old['tokens']:,}, so the tokenizer, the chat template or "
            "the built-in text is another"
        )
    before, now = (dict(zip(record["files"], record["hashes"], strict=True)) for record in (old, new))
    changes = [
        *(f"{name} has other contents" for name in now if before.get(name, now[name]) != now[name]),
        *(f"{name} is new" for name in now if name not in before),
        *(f"{name} is gone" for name in before if name not in now),
    ] or ["its files come in another order"]
    return changes[0] + (f", among {len(changes):,} differences" if len(changes) > 1 else "")
