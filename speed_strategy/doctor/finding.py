"""What a check reports."""

from typing import NamedTuple

OK = "ok"
# Something optional is missing, or may come to matter.
NOTE = "note"
# Training would fail, or be slower than it should.
FAIL = "FAIL"


class Finding(NamedTuple):
    status: str
    subject: str
    detail: str
    fix: str = ""


def reason(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
