"""Numbers of bytes, as people write and read them."""

import re

_UNITS = {f"{prefix}{i}B": base ** (n + 1) for n, prefix in enumerate("KMGT") for i, base in (("", 1000), ("I", 1024))}


def parse_size(name: str, size: int | str) -> int:
    """`size` is a number of bytes, or a number with a unit."""
    if isinstance(size, int) and size > 0:
        return size
    found = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*([KMGT]I?B)\s*", str(size).upper())
    if found is None or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f'{name} must be a size above 0, such as "24GiB" or "500MB", but is {size!r}.')
    return count


def format_size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
