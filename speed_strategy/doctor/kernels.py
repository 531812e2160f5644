"""Each op's back end, and whether its results are right."""

from collections.abc import Iterator

import torch

from speed_strategy.doctor.finding import FAIL, OK, Finding
from speed_strategy.ops import backend
from speed_strategy.ops.core.verification import verify_ops

REINSTALL = "reinstall speed-strategy with pip's --no-cache-dir"


def on_cpu() -> Iterator[Finding]:
    yield from _verify(torch.device("cpu"), None)


def on_gpus() -> Iterator[Finding]:
    """One GPU of each model, and one variant of each op, since each takes a compile."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for index in sorted({torch.cuda.get_device_name(index): index for index in reversed(indices)}.values()):
        yield from _verify(torch.device("cuda", index), 1)


def _verify(device: torch.device, most_variants: int | None) -> Iterator[Finding]:
    if isinstance(library := backend._library(device), str):
        # A reason ends with its remedy.
        cause, colon, fix = library.rpartition(": ")
        yield Finding(FAIL, f"ops on {device}", f"plain torch, which is slower: {cause or fix}", fix if colon else "")
        return
    for verdict in verify_ops(device, most_variants=most_variants):
        if verdict.problem is None:
            variants = f"{verdict.checked} variant{'s' * (verdict.checked != 1)}"
            yield Finding(OK, verdict.op, f"{library.description}, matches plain torch in {variants}")
        else:
            yield Finding(FAIL, verdict.op, f"on {device}, {verdict.problem}", REINSTALL)
