"""Compiled kernels on disk. Losing an entry costs only a compile, so no failure here is an error."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    # The driver is given no length with an image, so it would read past the end of a truncated one.
    digest, image = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return image if hashlib.sha256(image).digest() == digest else None


def write(key: str, image: bytes) -> None:
    # Ranks that race write the same bytes, and a rename is atomic, so there is no lock to go stale.
    path = _path(key)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(hashlib.sha256(image).digest() + image)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("SPEED_CACHE_DIR") or os.path.join(home, "speed-strategy")
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.kernel")
