"""Makes a stage-3 model whole again without any rank holding it in memory."""

import os
import platform
from collections.abc import Sequence

from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.scratch import Scratch, map_file, remove
from speed_strategy.zero.sharded_weights import ShardedWeights


def release_to_files(buckets: Sequence[ShardedWeights], scratch: Scratch, ranks: Ranks) -> None:
    """One rank on each host writes the files, and all map them. All ranks call this together."""
    writers: dict[str, int] = {}
    for rank, host in enumerate(ranks.host_gather(platform.node())):
        writers.setdefault(host, rank)
    for weights in buckets:
        paths: list[str] = []
        try:
            if ranks.world_rank in writers.values() and not weights.lent:
                paths.extend(scratch.write(value) for value in weights.peek().values())
            visible = [theirs for theirs in ranks.host_gather(paths) if theirs and os.path.exists(theirs[0])]
            if visible and not weights.lent:
                files = zip(weights.slots, visible[0], strict=True)
                weights.replace_by({slot: map_file(path, slot.on_meta(), shared=False) for slot, path in files})
            elif not weights.lent:
                weights.replace_by({slot: scratch.spill(value) for slot, value in weights.peek().items()})
            ranks.host_max([0])
        finally:
            for path in paths:
                remove(path)
