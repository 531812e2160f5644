"""Raises the process's soft limit on open files while shared-memory links need it, and then puts it back."""

import sys

# How many claims are open, and the soft limit before and after it was raised for them.
_claims = 0
_raised: tuple[int, int] | None = None


def claim(descriptors: int) -> None:
    """Allow at least this many, or as many as the hard limit does, until the matching `release`."""
    global _claims, _raised
    assert sys.platform == "linux"
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(descriptors, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        before, ours = _raised or (soft, soft)
        _raised = before if soft == ours else soft, wanted
    _claims += 1


def release() -> None:
    """The last release restores the limit, unless user code has set another since it was raised."""
    global _claims, _raised
    assert sys.platform == "linux"
    import resource

    _claims -= 1
    if not _claims and _raised is not None:
        (before, ours), _raised = _raised, None
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == ours:
            resource.setrlimit(resource.RLIMIT_NOFILE, (before, hard))
