"""Lets a rank read another rank's shards without a collective.

Code written for DDP reads weights, gradients and optimizer state on one rank alone, to log or to save them. A
collective would hang there, so each rank runs a thread that answers requests. What it hands out cannot change under the
reader, since shards are written only after a collective that the reader has yet to join.

On a GPU the thread makes CUDA calls. `Schedule` ensures that they never wait for a collective that needs the reader.
"""

import io
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from speed_strategy.zero.comm.gloo import FIRST_TAG, FOREVER, integers
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.schedule import Schedule
from speed_strategy.zero.comm.streams import current_stream, side_stream, use_device
from speed_strategy.zero.offload import buffer_pool
from speed_strategy.zero.offload.placement import HOST, Held, load, load_into
from speed_strategy.zero.profiling import labelled

# Gives the values that other ranks may read under one key.
Offer = Callable[[], dict[str, Any]]

# Message tags.
_REQUEST, _REPLY, _LEAVE = range(FIRST_TAG, FIRST_TAG + 3)
# Sent in place of a key. The numbers of `tell`'s messages count down from `_MESSAGE`.
_STOP, _MESSAGE = -1, -2
_ELSEWHERE = "it is at another point of the run, or can't read its own."


class StateLock:
    """Lets user code read weights, gradients and optimizer state from its own threads.

    Whoever fetches sharded values holds it. The engine takes it before the sync point that lets other ranks write to
    their shards, and keeps it until it has published its own. So its holder reads shards that are all of one step.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._condition = threading.Condition(threading.RLock())

    def __enter__(self) -> None:
        if not self.try_to_acquire():
            # The holder may be reading from a rank that waits for a collective of this one's.
            self._schedule.catch_up()
            self._condition.acquire()

    def release(self, *_: object) -> None:
        self._condition.release()

    __exit__ = release

    def try_to_acquire(self) -> bool:
        return self._condition.acquire(blocking=False)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        self._condition.wait_for(condition, seconds)

    def notify(self) -> None:
        self._condition.notify_all()


class ShardServer:
    """Serves this rank's shards to the other ranks, and reads theirs."""

    def __init__(self, ranks: ProcessGroups) -> None:
        self.timeout = ranks.timeout
        self._ranks = ranks
        self._offers: dict[int, Offer] = {}
        self._next_key = 0
        self.version = 0
        self.written: torch.cuda.Event | None = None
        self._published = threading.Condition()
        self._reading = threading.Lock()
        self.lock = StateLock(ranks.schedule)
        self._process: int | None = os.getpid()
        # This thread answers requests while the rank does anything else. Only the reading rank waits for it.
        self._thread = threading.Thread(target=self._serve, name="speed-strategy-shard-server", daemon=True)
        self._first = ranks.world_rank - ranks.rank
        # For a run that fails. These are world ranks, and `heard` has each rank's value for each message.
        self.dead: set[int] = set()
        self.heard: dict[int, dict[int, int]] = defaultdict(dict)
        self.on_message: dict[int, Callable[[], None]] = {}
        self.news = threading.Event()
        self.last_served = 0.0
        # Ranks of the group whose shards `read_shards` leaves as zeros.
        self.left_out: set[int] = set()
        self._final = False
        if ranks.world > 1:
            self._thread.start()

    def offer(self, offer: Offer) -> int:
        """Make something readable. Ranks make their offers in one order, so the key means the same to all."""
        self._next_key += 1
        self._offers[self._next_key] = offer
        return self._next_key

    def withdraw_offers(self) -> None:
        self._offers.clear()

    def publish(self, for_good: bool = False) -> None:
        """Announce that this rank's shards are written. A reader that is ahead of this rank waits for this call.

        A rank that has failed publishes `for_good`, since it will never catch up with its readers.
        """
        with self._published:
            if self._ranks.device.type == "cuda" and self._ranks.world > 1:
                self.written = current_stream(self._ranks.device).record_event()
            self.version += not for_good
            self._final |= for_good
            self._published.notify_all()

    def offered(self, key: int) -> dict[str, Any]:
        return self._offers[key]()

    def require_connection(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError(
                "This needs values that other ranks hold, which are out of reach in a forked process and after "
                "a failed run. Give workers a copy.deepcopy of the model; after a failure, use the last checkpoint."
            )

    @labelled("read_shards")
    def read(self, key: int, rank: int) -> dict[str, Any]:
        """What another rank offers under `key`. Its tensors arrive on the CPU."""
        self._prepare_to_read()
        with self._reading:
            owner = self._first + rank
            self._send(integers(self._ranks.world_rank, key, self.version, 0), owner, _REQUEST)
            length = self._receive(integers(0), owner)
            header = self._receive(torch.empty(int(length), dtype=torch.uint8, device="cpu"), owner)
            reply = torch.load(io.BytesIO(header.numpy().data), weights_only=True)
            if isinstance(reply, str):
                raise RuntimeError(f"Rank {rank} could not hand over its shard: {reply}")
            return {
                name: self._receive(torch.empty_like(value, device="cpu"), owner)
                if isinstance(value, Tensor)
                else value
                for name, value in reply.items()
            }

    @labelled("read_shards")
    def read_shards(self, key: int, device: torch.device, copy: bool = False) -> Tensor:
        """Every rank's "shard" under `key`, concatenated. Without `copy`, a single rank may get the shard itself."""
        mine, ranks = self.offered(key)["shard"], self._ranks
        if ranks.size == 1 and not copy:
            return load(mine, device)
        self._prepare_to_read()
        full = buffer_pool.empty(ranks.size * mine.numel(), mine.dtype, HOST).view(ranks.size, -1)
        raw, answered = full.view(torch.uint8), torch.ones(ranks.size, 1, dtype=torch.int64, device=HOST)
        request, errors = integers(ranks.world_rank, key, self.version, raw.shape[1]), list[RuntimeError]()
        with self._reading:
            # Be ready for every answer before waiting for any: each owner's thread serves one reader at a time.
            answers = {}
            for rank in self.left_out:
                full[rank] = 0
            for rank in (rank for rank in ranks.others if rank not in self.left_out):
                with _noting(errors):
                    inbox, owner = ranks.replies.inboxes.get(rank), self._first + rank
                    parts = [answered[rank]] if inbox else [answered[rank], raw[rank]]
                    transfers = [ranks.serving.recv([part], owner, _REPLY) for part in parts]
                    transfers.append(ranks.serving.send([request], owner, _REQUEST))
                    answers[rank] = transfers, inbox.expect(raw.shape[1]) if inbox else None
            load_into(full[ranks.rank], mine)
            for rank, (transfers, delivery) in answers.items():
                with _noting(errors):
                    for work in transfers:
                        work.wait(self.timeout)
                    if delivery is not None:
                        delivery.wait(self.timeout)
                        raw[rank] = delivery.data
        if errors:
            raise errors[0]
        if not answered.all():
            raise RuntimeError(f"Another rank could not hand over its shard: {_ELSEWHERE}")
        return full.view(-1).to(device).data  # With a version counter that starts at zero.

    def tell(self, ranks: Iterable[int], message: int, value: int) -> None:
        """Send a message, which each rank's thread notes in `heard`. Unreachable ranks are added to `dead`."""
        for rank in set(ranks) - self.dead:
            try:
                self._send(integers(self._ranks.world_rank, _MESSAGE - message, value, 0), rank, _REQUEST)
            except RuntimeError:
                self.dead.add(rank)

    def wait_for_readers(self) -> None:
        """A barrier within `timeout`. gloo's own ignores a short timeout on all ranks but one."""
        control, others = self._ranks.shard_control, self._ranks.others
        transfers = [control.recv([integers(0)], rank, _LEAVE) for rank in others]
        for work in transfers + [control.send([integers(0)], rank, _LEAVE) for rank in others]:
            work.wait(self.timeout)

    def close(self) -> None:
        """End the threads, once no rank reads any more. gloo can't send to itself, so each rank ends the next one's."""
        self.disconnect()
        if (ranks := self._ranks).world > 1:
            # The next rank may be of another shard group, or may have yet to hear from a third.
            ranks.serving.barrier().wait(self.timeout)
            self._send(integers(ranks.world_rank, _STOP, 0, 0), (ranks.world_rank + 1) % ranks.world, _REQUEST)
            self._thread.join(self.timeout.total_seconds())

    def disconnect(self) -> None:
        self._process = None

    def _prepare_to_read(self) -> None:
        self.require_connection()
        self._ranks.schedule.catch_up()

    def _serve(self) -> None:
        use_device(self._ranks.device)
        # A broken connection means that a rank has died. The main thread reports it at its next collective.
        with suppress(RuntimeError):
            while True:
                request = integers(0, 0, 0, 0)
                self._ranks.serving.recv_anysource([request], _REQUEST).wait(FOREVER)
                rank, key, version, shard_bytes = request.tolist()
                if key == _STOP:
                    return
                if key <= _MESSAGE:
                    self.heard[_MESSAGE - key][rank] = version
                    self.on_message.get(_MESSAGE - key, lambda: None)()
                    self.news.set()
                    continue
                with suppress(RuntimeError):  # Other ranks may read on when this reader has died.
                    self._answer(rank, self._on_host(key, version), shard_bytes)
                self.last_served = time.monotonic()

    def _answer(self, rank: int, values: dict[str, Any] | None, shard_bytes: int) -> None:
        if shard_bytes:
            self._send(integers(values is not None), rank, _REPLY)
            self._send_shard(values["shard"] if values else torch.zeros(shard_bytes, dtype=torch.uint8), rank)
        else:
            self._send_with_outline(values, rank)

    def _on_host(self, key: int, version: int) -> dict[str, Any] | None:
        try:
            with self._after_write(version) as ready:
                offered = self.offered(key)
                if not ready or offered.get("shard", 0) is None:
                    return None
                return {k: load(v, HOST).detach() if isinstance(v, Held) else v for k, v in offered.items()}
        except (KeyError, OSError, RuntimeError):  # The reader raises, where silence would leave it waiting.
            return None

    def _send_shard(self, shard: Tensor, rank: int) -> None:
        links = self._ranks.replies
        if links.outbox is not None and rank - self._first in links.inboxes:
            links.outbox.send(shard.view(torch.uint8), [rank - self._first])
        else:
            self._send(shard, rank, _REPLY)

    def _send_with_outline(self, values: dict[str, Any] | None, rank: int) -> None:
        header = io.BytesIO()
        torch.save(_ELSEWHERE if values is None else {name: _outline(v) for name, v in values.items()}, header)
        self._send(integers(header.tell()), rank, _REPLY)
        self._send(torch.frombuffer(header.getbuffer(), dtype=torch.uint8), rank, _REPLY)
        for value in (values or {}).values():
            if isinstance(value, Tensor):
                self._send(value, rank, _REPLY)

    @contextmanager
    def _after_write(self, version: int) -> Iterator[bool]:
        """Gives whether this rank has come as far as the reader."""
        with self._published:
            ready = self._published.wait_for(
                lambda: self._final or self.version >= version, self.timeout.total_seconds()
            )
        if self.written is None:
            yield ready
            return
        # On the compute stream the reader would wait for all that this rank has queued since it published. This stream
        # overlaps that work, and only this thread waits for it.
        stream = side_stream(self._ranks.device, "answering")
        stream.wait_event(self.written)
        with torch.cuda.stream(stream):
            yield ready

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        if tensor.numel():
            self._ranks.serving.send([tensor.reshape(-1).view(torch.uint8)], rank, tag).wait(self.timeout)

    def _receive(self, tensor: Tensor, rank: int) -> Tensor:
        if tensor.numel():
            self._ranks.serving.recv([tensor.view(-1).view(torch.uint8)], rank, _REPLY).wait(self.timeout)
        return tensor


@contextmanager
def reconnected(closed: ProcessGroups) -> Iterator[tuple[ProcessGroups, ShardServer]]:
    """New CPU groups and a server, to read shards that have outlived their fit. All ranks enter this together."""
    ranks = ProcessGroups(HOST, closed.world, closed.timeout, closed.size)
    shard_server = ShardServer(ranks)
    yield ranks, shard_server
    shard_server.wait_for_readers()
    shard_server.close()
    ranks.close()


@contextmanager
def _noting(errors: list[RuntimeError]) -> Iterator[None]:
    """Collect an error instead of raising it. The other answers must still be taken, or a later read gets them."""
    try:
        yield
    except RuntimeError as error:
        errors.append(error)


def _outline(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value
