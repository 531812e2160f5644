"""Brings a bucket's shares together at stage 3. Ranks may run different units, in different orders, or none at all."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.placement import start_loading
from speed_strategy.zero.split_parameter import unobserved
from speed_strategy.zero.streams import beside_compute
from speed_strategy.zero.transfer import Arrival, Transfer


@dataclass
class Fetch:
    """Without a `source`, the shares are read from their owners once they are needed."""

    key: int
    source: "Future[Tensor] | _Gather | None"


@dataclass(kw_only=True)
class _Gather(Transfer):
    whole: Tensor


class Fetcher:
    """CPUs ask each owner for its share, from a thread. GPUs all-gather, in the order of their `Schedule`."""

    def __init__(self, ranks: Ranks, peers: Peers) -> None:
        self._ranks, self._peers = ranks, peers
        self._worker = ThreadPoolExecutor(1, "speed-strategy-fetch") if ranks.point_to_point else None
        self._units: deque[torch.cuda.Event] = deque()
        if self._worker is None:
            ranks.schedule.start_gather = self._all_gather

    def start(self, key: int) -> Fetch:
        """Fetch what the ranks offer as "share" under `key`, end to end."""
        self._peers.require_connection()
        if self._worker is not None:
            return Fetch(key, self._worker.submit(self._read, key))
        gather = self._ranks.schedule.gather(key)
        assert gather is None or isinstance(gather, _Gather)
        return Fetch(key, gather)

    def finish(self, fetch: Fetch) -> Arrival:
        if isinstance(fetch.source, _Gather):
            return Arrival(fetch.source.whole, fetch.source)
        whole = self._read(fetch.key) if fetch.source is None else fetch.source.result()
        return Arrival(whole, Transfer())

    def drop(self, fetch: Fetch) -> None:
        """The share may be overwritten after this, and the buffer used again."""
        if isinstance(fetch.source, _Gather):
            fetch.source.wait()
        elif fetch.source is not None:
            fetch.source.result()

    def begin_unit(self, first: bool) -> None:
        """Wait for the unit before last. A host further ahead would take buffers faster than the GPU gives them up."""
        if self._ranks.device.type == "cuda":
            if first:
                self._units.clear()
            self._units.append(torch.cuda.current_stream(self._ranks.device).record_event())
            if len(self._units) > 1:
                self._units.popleft().synchronize()

    def close(self, together: bool) -> None:
        if self._worker is not None:
            self._worker.shutdown(wait=together)

    def _read(self, key: int) -> Tensor:
        with unobserved(), torch.inference_mode(False):
            return self._peers.read_shares(key, self._ranks.device, copy=True)

    def _all_gather(self, key: int) -> _Gather:
        share, ranks = self._peers.offered(key)["share"], self._ranks
        with unobserved(), torch.inference_mode(False):
            whole = torch.empty(ranks.size * share.numel(), dtype=share.dtype, device=ranks.device)
            # An offloaded share's copy overlaps the unit in use. NCCL's stream waits for it, and the unit for both.
            with beside_compute(ranks.device, "to device") as copied:
                start_loading(whole.view(ranks.size, -1)[ranks.rank], share)
                works = ranks.all_gather(whole).works
            return _Gather([*copied, *works], whole=whole.data)  # With a version counter that starts at zero.
