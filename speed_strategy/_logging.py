"""Messages about choices that cost speed or memory but change no result."""

import logging

import torch.distributed as dist

_log = logging.getLogger("speed_strategy")
_given: set[str] = set()


def notice(message: str, once: str | None = None) -> None:
    """Log on the first rank. Of the messages that share a `once`, a process gives the first."""
    if once in _given or (dist.is_initialized() and dist.get_rank() > 0):
        return
    if once is not None:
        _given.add(once)
    _log.warning("speed: %s", message)
