"""Reading another rank's share without that rank's code taking part.

Code written for DDP reads weights, gradients and optimizer state on one rank alone, to log or to save them. A
collective would hang there, so each rank runs a thread that answers requests. What it hands out cannot change
under the reader: shares are written only after a collective that the reader has yet to join.
"""

import io
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from speed_strategy.zero.collectives import Ranks

Offer = Callable[[], dict[str, Any]]

# gloo numbers its own messages from zero.
_REQUEST, _REPLY, _LEAVE = range(2**30, 2**30 + 3)
_STOP = -1
_FOREVER = timedelta(days=3650)


class Peers:
    def __init__(self, ranks: Ranks) -> None:
        self.timeout = ranks.timeout
        self._ranks = ranks
        self._offers: dict[int, Offer] = {}
        self._next_key = 0
        self._version = 0
        self._written: torch.cuda.Event | None = None
        self._published = threading.Condition()
        self._reading = threading.Lock()
        self._process: int | None = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="speed-strategy-peers", daemon=True)
        if ranks.size > 1:
            self._thread.start()

    def offer(self, offer: Offer) -> int:
        """Make something readable. Ranks make their offers in one order, so the key means the same to all."""
        self._next_key += 1
        self._offers[self._next_key] = offer
        return self._next_key

    def withdraw_offers(self) -> None:
        self._offers.clear()

    def publish(self) -> None:
        """Say that this rank's shares are written. A reader that is ahead of this rank waits for this call."""
        if self._ranks.size == 1:
            return
        with self._published:
            if self._ranks.device.type == "cuda":
                self._written = torch.cuda.current_stream(self._ranks.device).record_event()
            self._version += 1
            self._published.notify_all()

    def read(self, key: int, rank: int) -> dict[str, Any]:
        """What `rank` offers under `key`. Another rank's tensors arrive on the CPU."""
        if rank == self._ranks.rank:
            return self._offers[key]()
        if self._process != os.getpid():
            raise RuntimeError(
                f"This needs values that rank {rank} holds, which are out of reach in a forked process and after "
                "a failed run. Give workers a copy.deepcopy of the model; after a failure, use the last checkpoint."
            )
        with self._reading:
            self._send(_integers(self._ranks.rank, key, self._version), rank, _REQUEST)
            length = self._receive(_integers(0), rank, _REPLY)
            header = self._receive(torch.empty(int(length), dtype=torch.uint8, device="cpu"), rank, _REPLY)
            reply = torch.load(io.BytesIO(header.numpy().data), weights_only=True)
            if isinstance(reply, str):
                raise RuntimeError(f"Rank {rank} could not hand over its share: {reply}")
            return {
                name: self._receive(torch.empty_like(value, device="cpu"), rank, _REPLY)
                if isinstance(value, Tensor)
                else value
                for name, value in reply.items()
            }

    def read_shares(self, key: int, device: torch.device) -> Tensor:
        """Every rank's `share` under `key`, end to end. For reading only: on one rank it is the share itself."""
        mine = self._offers[key]()["share"]
        if self._ranks.size == 1:
            return mine.to(device)
        whole = mine.new_empty((self._ranks.size, mine.numel()), device=device)
        for rank in (self._ranks.rank, *self._ranks.others):
            whole[rank] = self.read(key, rank)["share"]
        return whole.view(-1)

    def wait_for_readers(self) -> None:
        """A barrier within `timeout`. gloo's own ignores a short timeout on all ranks but one."""
        control, others = self._ranks.control, self._ranks.others
        works = [control.recv([_integers(0)], rank, _LEAVE) for rank in others]
        for work in works + [control.send([_integers(0)], rank, _LEAVE) for rank in others]:
            work.wait(self.timeout)

    def close(self) -> None:
        """End the threads, once no rank reads any more. gloo can't send to itself, so each rank ends the next one's."""
        self.disconnect()
        if self._ranks.size > 1:
            self._send(_integers(self._ranks.rank, _STOP, 0), self._ranks.others[0], _REQUEST)
            self._thread.join(self.timeout.total_seconds())

    def disconnect(self) -> None:
        self._process = None

    def _serve(self) -> None:
        # A broken connection means that a rank has died. The main thread reports it at its next collective.
        with suppress(RuntimeError):
            while True:
                request = _integers(0, 0, 0)
                self._ranks.control.recv_anysource([request], _REQUEST).wait(_FOREVER)
                rank, key, version = request.tolist()
                if key == _STOP:
                    return
                self._answer(rank, key, version)

    def _answer(self, rank: int, key: int, version: int) -> None:
        with self._published:
            ready = self._published.wait_for(lambda: self._version >= version, self.timeout.total_seconds())
        offer = self._offers.get(key) if ready else None
        values = offer() if offer else {}
        outline = {name: _outline(value) for name, value in values.items()}
        header = io.BytesIO()
        torch.save(outline if offer else "it is at another point of the run.", header)
        self._send(_integers(header.tell()), rank, _REPLY)
        self._send(torch.frombuffer(header.getbuffer(), dtype=torch.uint8), rank, _REPLY)
        with self._after_last_write():
            for value in values.values():
                if isinstance(value, Tensor):
                    self._send(value.detach().cpu(), rank, _REPLY)

    def _after_last_write(self) -> AbstractContextManager:
        if self._written is None:
            return nullcontext()
        # Not the compute stream: it may already be waiting in a collective for the rank that is reading.
        stream = torch.cuda.Stream(self._ranks.device)
        stream.wait_event(self._written)
        return torch.cuda.stream(stream)

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        if tensor.numel():
            self._ranks.control.send([tensor.reshape(-1).view(torch.uint8)], rank, tag).wait(self.timeout)

    def _receive(self, tensor: Tensor, rank: int, tag: int) -> Tensor:
        if tensor.numel():
            self._ranks.control.recv([tensor.view(-1).view(torch.uint8)], rank, tag).wait(self.timeout)
        return tensor


def _integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _outline(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value
