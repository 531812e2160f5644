"""Explains gloo's errors in terms of hosts and ranks. Its own messages name only source files and addresses."""

import re
from collections.abc import Sequence
from datetime import timedelta

from speed_strategy.hosts.roster import Roster

_CLOSED = re.compile(r"(?:closed by peer|Read error|writev?) \[([^\]]+)\]|Socket (?:unexpectedly )?closed")
_SILENT = re.compile(r"timed out|timeout|No route to host|Network is unreachable", re.IGNORECASE)


def explain(error: BaseException | None, roster: Roster, timeout: timedelta, failed: Sequence[int] = ()) -> str | None:
    """None for an error that isn't about the connection between ranks. `failed` lists ranks that reported failing."""
    text = str(error).partition(". This is typically caused")[0]
    if not isinstance(error, RuntimeError) or not re.search(
        r"gloo|pair closure|waiting for rank \d+, on this host", text
    ):
        return None
    me, others = f"Rank {roster.rank} on {roster.here.name}", [host for host in roster.ranks if host != roster.here]
    if failed:
        return f"{me} has lost rank {failed[0]}, which has failed. Its own log says why."
    if _SILENT.search(text):
        link = f"the link to {' or '.join(map(roster.describe, others))} is down, or " if others else ""
        return (
            f"{me} has had no answer within the timeout of {timeout.total_seconds():g} s: {link}a rank is stuck. "
            "If ranks are rightly kept waiting that long, raise the timeout."
        )
    if closed := _CLOSED.search(text):
        # Hosts may have addresses in common, such as that of Docker's bridge.
        owners = [host for host in roster.ranks if closed[1] in host.addresses]
        where = f" on {roster.describe(owners[0])}" if len(owners) == 1 else ""
        return f"{me} has lost a rank{where}, which was killed or has failed. Its own log, or its launcher's, says why."
    return None
