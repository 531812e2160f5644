"""Brings a bucket's shares together in the background, for whichever ranks ask.

No rank's code has to take part, so ranks may run different units, in different orders, or none at all.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.placement import load_into
from speed_strategy.zero.streams import side_stream, use_device

# Seconds that a rank with nothing to fetch waits for a request of its own before it joins the others' round.
_PATIENCE = 0.1
# After this many rounds in a row for others alone, a rank counts as idle and joins at once.
_IDLE_ROUNDS = 4
_KEYS = 2**31


class Pulls:
    """For CPUs: asks each owner for its share."""

    def __init__(self, ranks: Ranks, peers: Peers) -> None:
        self._ranks, self._peers = ranks, peers
        self._worker = ThreadPoolExecutor(1, "speed-strategy-fetch")

    def start(self, key: int) -> "Future[Tensor]":
        """Fetch what the ranks offer as "share" under `key`, end to end."""
        self._peers.require_connection()
        return self._worker.submit(self._peers.read_shares, key, self._ranks.device, copy=True)

    def finish(self, fetch: "Future[Tensor]") -> Tensor:
        return fetch.result()

    def close(self, together: bool) -> None:
        self._worker.shutdown(wait=together)


@dataclass
class _Request:
    key: int
    number: int
    result: "Future[Tensor]" = field(default_factory=Future)


class Rounds:
    """For GPUs, where only a collective is fast: a thread on each rank votes on what to all-gather next.

    Ranks that run the same code ask for the same bucket, so each is gathered once. The others drop the result.
    """

    def __init__(self, ranks: Ranks, peers: Peers) -> None:
        self._ranks, self._peers = ranks, peers
        self._data, self._votes = ranks.new_shard_group(None), ranks.new_shard_group("gloo")
        # NCCL connects at a group's first use and waits for the whole device meanwhile, which a thread must not.
        ranks.all_gather(torch.zeros(ranks.size * 64, device=ranks.device), self._data).wait()
        self._stream = side_stream(ranks.device, "gathering") if ranks.device.type == "cuda" else None
        self._marks: deque[torch.cuda.Event] = deque()
        self._requests: deque[_Request] = deque()
        self._count, self._counted_version = 0, -1
        self._closing = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="speed-strategy-fetch", daemon=True)
        self._thread.start()

    def start(self, key: int) -> "Future[Tensor]":
        self._peers.require_connection()
        if self._stream is not None:
            # A host that ran far ahead of its GPU would gather weights faster than the GPU is done with them.
            self._marks.append(torch.cuda.current_stream(self._ranks.device).record_event())
            if len(self._marks) > 2:
                self._marks.popleft().synchronize()
        with self._changed:
            if self._counted_version != self._peers.version:
                self._count, self._counted_version = 0, self._peers.version
            self._count += 1
            request = _Request(key, self._count)
            if self._failure is not None:
                raise RuntimeError(f"Weights can no longer be gathered: {self._failure}") from self._failure
            self._requests.append(request)
            self._changed.notify()
        return request.result

    def finish(self, fetch: "Future[Tensor]") -> Tensor:
        whole = fetch.result()
        if self._stream is not None:
            whole.record_stream(torch.cuda.current_stream(whole.device))
        return whole

    def close(self, together: bool) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(None if together else 10 * _PATIENCE)

    def _run(self) -> None:
        try:
            use_device(self._ranks.device)
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                self._serve()
        except BaseException as error:
            with self._changed:
                self._failure = error
                while self._requests:
                    self._requests.popleft().result.set_exception(error)

    def _serve(self) -> None:
        for_others = 0
        while True:
            with self._changed:
                patience = 0 if for_others >= _IDLE_ROUNDS else _PATIENCE
                self._changed.wait_for(lambda: self._requests or self._closing, patience)
                mine = self._requests[0] if self._requests else None
            key, closing = self._vote(mine)
            if closing:
                return
            if key is None:
                for_others = 0
                continue
            whole = self._gather(key)
            for_others = 0 if mine is not None else for_others + 1
            if mine is not None and mine.key == key:
                self._requests.popleft().result.set_result(whole)
            del whole

    def _vote(self, mine: _Request | None) -> tuple[int | None, bool]:
        """The key to gather, if any, and whether all ranks are closing."""
        version = self._peers.version
        # The earliest request wins, so a rank that has fallen behind catches up.
        choice = 0 if mine is None else (_KEYS - mine.number) * _KEYS + mine.key
        votes = torch.tensor([choice, version if mine else 0, -version, not self._closing], device="cpu")
        if self._ranks.size > 1:
            dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._votes)
        choice, needed, negated_oldest, running = votes.tolist()
        if choice and needed > -negated_oldest:  # An owner is still writing its share.
            time.sleep(1e-4)
            return None, False
        return choice % _KEYS or None, not running and not choice

    def _gather(self, key: int) -> Tensor:
        share, ranks = self._peers.offered(key)["share"], self._ranks
        if self._stream is not None and (written := self._peers.written) is not None:
            self._stream.wait_event(written)
        whole = torch.empty(ranks.size * share.numel(), dtype=share.dtype, device=ranks.device)
        load_into(whole.view(ranks.size, -1)[ranks.rank], share)
        ranks.all_gather(whole, self._data).wait()
        if self._stream is not None:
            # Once any rank has its result, every owner has read its share and may overwrite it.
            self._stream.synchronize()
        return whole.data  # With a version counter that starts at zero.


Fetcher = Pulls | Rounds


def make_fetcher(ranks: Ranks, peers: Peers) -> Fetcher:
    return Pulls(ranks, peers) if ranks.point_to_point else Rounds(ranks, peers)
