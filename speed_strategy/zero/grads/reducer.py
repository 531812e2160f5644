"""Takes gradients from autograd, and reduces each bucket while backward goes on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import not_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.hooks import RemovableHandle

from speed_strategy._compat import DisableTorchFunctionSubclass, cuda_current_stream, current_autograd_node
from speed_strategy.zero.bucket import Bucket
from speed_strategy.zero.comm.control import ControlAllReduce, SyncPoint
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.comm.shm import GaveUp
from speed_strategy.zero.comm.streams import AsyncWork, StreamId, current_stream, stream_with
from speed_strategy.zero.grads.accumulators import Accumulators, accumulator_of
from speed_strategy.zero.grads.gradients import ShardedGradients, add_into
from speed_strategy.zero.grads.lazy_grad import Gradient, LazyGrad, settle, shown_in_grad
from speed_strategy.zero.grads.norms import GradientNorms
from speed_strategy.zero.layout import ParamInfo
from speed_strategy.zero.offload.placement import Stores
from speed_strategy.zero.profiling import labelled


@dataclass
class _Pass:
    """One backward pass."""

    reduces: bool
    last: bool
    # Buckets yet to be sent, in the order that all ranks follow, and the gradients that each waits for.
    queue: deque[Bucket] = field(default_factory=deque)
    awaited: dict[Bucket, set[ParamInfo]] = field(default_factory=dict)
    sent: set[Bucket] = field(default_factory=set)
    # Under way within the shard group, and in a later stage, such as the sum over replicas.
    reductions: deque[AsyncWork] = field(default_factory=deque)
    between_replicas: deque[AsyncWork] = field(default_factory=deque)
    # Gradients that this rank has a part in, and the buckets where that part hasn't been sent.
    contributed: set[ParamInfo] = field(default_factory=set)
    unsent: set[Bucket] = field(default_factory=set)
    arrivals: dict[ParamInfo, int] = field(default_factory=dict)
    # The 16-bit gradients of split weights, each with the stream that produces it.
    halves: dict[ParamInfo, tuple[Tensor, StreamId | None]] = field(default_factory=dict)
    # Hooks that drop arriving gradients, if this rank is to add nothing.
    discarding: list[RemovableHandle] = field(default_factory=list)

    def wait(self, leave: int) -> None:
        while len(self.reductions) > leave:
            if (following := self.reductions.popleft().advance()) is not None:
                self.between_replicas.append(following)
        while len(self.between_replicas) > leave:
            self.between_replicas.popleft().wait()


class Reducer:
    """Hooks the gradient accumulators, and sends the buckets in an order that all ranks follow."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        sparse: Sequence[Parameter],
        ranks: ProcessGroups,
        shard_server: ShardServer,
        control: ControlAllReduce,
        stores: Stores,
        in_flight: int,
    ) -> None:
        """`in_flight` reductions are under way at once. Each holds a full bucket."""
        self._in_flight = in_flight
        self.passes = 0
        self._buckets = buckets
        self._sparse = sparse
        self._ranks, self._shard_server = ranks, shard_server
        self._control = control
        self._stores = stores
        self._items = [(bucket, item) for bucket in buckets for item in bucket.gradients.items]
        self._gradients = [item for _, item in self._items]
        sharded = [bucket.gradients for bucket in buckets if isinstance(bucket.gradients, ShardedGradients)]
        self._outgoing = {item.info: gradients for gradients in sharded for item in gradients.items}
        self._norms = GradientNorms(sharded, ranks, shard_server)
        self._pass: _Pass | None = None
        # How many buckets were sent by passes that then failed, and those of their reductions still under way.
        self.sent_in_vain = 0
        self._stranded: list[AsyncWork] = []
        # The expected order of the buckets and the expected gradients, corrected by each pass. A wrong guess costs
        # overlap, but never changes a result.
        self._order = list(reversed(buckets))
        self._arrivals: list[int] = []
        self._expected = {item.info for _, item in self._items}
        # Those of each bucket that the pass which is about to begin will wait for.
        self._awaited: dict[Bucket, set[ParamInfo]] = {}
        self._accumulators = Accumulators([], [])
        # Parameters whose accumulator user code has hooked. Their gradients must pass through it into `.grad`.
        self._watched: set[ParamInfo] = set()
        # Parameters with tensor hooks, which run within the accumulator and may read `.grad`.
        self._tensor_hooked: set[ParamInfo] = set()
        self._before_stray: Callable[[], None] = lambda: None
        for item in self._gradients:
            item.reading = partial(self._reading, item)

    def attach(self) -> None:
        hooks = [partial(self._collect, bucket, item) for bucket, item in self._items]
        self._accumulators = Accumulators([item.info.param for item in self._gradients], hooks)

    def watch_arrivals(self, before_stray: Callable[[], None] | None = None) -> None:
        """Also hook each accumulator before it runs. A step with one backward pass doesn't need that.

        `before_stray` is called when a gradient arrives while no pass is under way. It may begin one.
        """
        self._before_stray = before_stray or self._before_stray
        if not self._accumulators.has_prehooks:
            self._accumulators.add_prehooks([partial(self._arriving, item) for item in self._gradients])

    @property
    def active(self) -> bool:
        return self._pass is not None

    def close(self) -> None:
        self._accumulators.close()

    def survey(self, reduces: bool = True) -> list[list[int]]:
        """Settle the gradients, and return what the other ranks must know of them before a pass that reduces."""
        settle(items := self._gradients)
        self._watched = {items[index].info for index in self._accumulators.hooked_by_others()}
        with DisableTorchFunctionSubclass():
            for bucket, item in self._items:
                param = item.info.param
                hooked = bool(param._post_accumulate_grad_hooks) or item.info in self._watched
                item.user_owned = bucket.optimizer is None or hooked or (item.lazy is None and param._grad is not None)
            self._tensor_hooked = {item.info for item in items if item.info.param._backward_hooks}
            self._awaited = {
                bucket: {info for info in bucket.infos if info in self._expected and info.param.requires_grad}
                for bucket in (self._buckets if reduces else ())
            }
        summing = {bucket for bucket, item in self._items if item.local is not None or item.user_owned}
        reduced: list[int] = [item.reduced for item in items]
        return [
            [item.user_owned for item in items],
            reduced,
            [*map(not_, reduced)],
            [bool(self._awaited.get(bucket)) for bucket in self._buckets],
            [bucket in summing for bucket in self._buckets],
        ]

    def begin(self, reduces: bool, last: bool, survey: list[list[int]]) -> None:
        """Begin a pass. `last` is false if more micro-batches follow. If it `reduces`, `survey` is all-reduced."""
        current = _Pass(reduces, last)
        (user_owned, reduced, unreduced, wanted, summed), accumulates = survey, False
        for index, (bucket, item) in enumerate(self._items):
            # Shards add up to a gradient only if every rank has kept its own.
            item.user_owned = bool(user_owned[index] or (reduced[index] and unreduced[index]))
            if item.user_owned:
                item.hand_over()
            elif item.lazy is not None:
                accumulates = True
            elif item.spare is None:
                # Made later, its small blocks would split a freed gradient's, and malloc's heap would grow with each.
                item.spare = bucket.gradients.new_stand_in(item)
            if item.local is not None or (last and item.user_owned and item.info.param.grad is not None):
                current.contributed.add(item.info)
                current.unsent.add(bucket)
        if accumulates or self._tensor_hooked:
            self.watch_arrivals()
        for bucket, sums in zip(self._buckets, summed, strict=True):
            if isinstance(bucket.gradients, ShardedGradients):
                narrow = reduces and not sums and self._ranks.sends_16_bits
                bucket.gradients.begin_pass(_wire_dtype(bucket, narrow))
        if reduces:
            current.awaited = {b: self._awaited[b] for b, want in zip(self._buckets, wanted, strict=True) if want}
            current.queue.extend(bucket for bucket in self._order if bucket in current.awaited)
            schedule = self._ranks.schedule
            if any(item.user_owned for item in compress(self._gradients, reduced)):
                schedule.meet()  # Some rank may still be reading the shards of a gradient that it is handing over.
            schedule.start_reduction = partial(self._send_next, current)
            schedule.agree_to_reduce(len(current.queue))
        self.passes += 1
        self._pass = current

    def discard(self) -> None:
        """Have the pass under way add nothing on this rank."""
        assert self._pass is not None
        nodes = [*self._accumulators.nodes, *map(accumulator_of, self._sparse)]
        self._pass.discarding = [node.register_prehook(lambda _: (None,)) for node in nodes]

    def take_half(self, info: ParamInfo, grad: Tensor) -> bool:
        """Accept the 16-bit gradient of one use of a split weight. Several uses are summed in fp32."""
        if self._pass is None:
            return False
        if self._pass.discarding:
            return True
        if info in self._watched:
            return False
        if info in self._pass.halves:
            grad = add_into(self._pop_half(info).float(), grad)
        self._pass.halves[info] = grad, cuda_current_stream(grad.get_device()) if grad.is_cuda else None
        return True

    def gradient_space(self, info: ParamInfo, numel: int) -> Tensor | None:
        """The place in the outgoing buffer for the 16-bit gradients of this weight and of those right after it."""
        current = self._pass
        if current is None or current.discarding or (gradients := self._outgoing.get(info)) is None:
            return None
        return gradients.lend(info, numel, current.halves)

    @labelled("finish_backward")
    def finish(self) -> None:
        current = self._pass
        assert current is not None
        # The other buckets already have a `LazyGrad` in each `.grad`.
        unfinished = set()
        for (bucket, item), shown in zip(self._items, shown_in_grad(self._gradients), strict=True):
            if shown is None or shown is not item.lazy or item.info in current.halves:
                unfinished.add(bucket)
                if not item.user_owned and (shown is not None or item.info in current.halves):
                    self._collect(bucket, item)
        if current.reduces:
            self._finish_reducing(current)
        current.sent.clear()
        self._leave(unfinished, written=current.reduces)

    def abandon(self) -> None:
        """Leave a failed pass, if there is one, with the gradients so far in `.grad`."""
        if self._pass is not None and self._pass.reduces:
            self._ranks.give_up_reducing()
            self._ranks.schedule.abandon_run()
        self._leave(self._buckets, written=False)

    def _leave(self, unfinished: Iterable[Bucket], written: bool) -> None:
        if (current := self._pass) is not None:
            for hook in current.discarding:
                hook.remove()
            self.sent_in_vain += len(current.sent)
            self._stranded += [*current.between_replicas, *current.reductions]
        with self._shard_server.lock:
            self._pass = self._ranks.schedule.start_reduction = None
            for bucket in unfinished if current is not None else ():
                bucket.gradients.end_pass(current.last)  # type: ignore[union-attr]
            if written:
                self._shard_server.publish()
            self._shard_server.lock.notify()

    def recover(self, fewest: int, most: int) -> None:
        """Go on after failed passes, given the range of `sent_in_vain` over the ranks."""
        if fewest != most:
            raise RuntimeError(
                "A backward pass has failed at different points on different ranks, so their reductions no longer "
                "match. Resume from the last checkpoint."
            )
        # Finish each, oldest first: ranks on hosts of different sizes are at different stages of one reduction.
        for work in self._stranded:
            work.wait()
        self.sent_in_vain, self._stranded = 0, []

    def _has_failed(self) -> bool:
        return self.sent_in_vain > 0

    @contextmanager
    def _reading(self, item: Gradient) -> Iterator[None]:
        with self._shard_server.lock:
            if not self._ranks.schedule.computing:
                self._shard_server.lock.wait_for(lambda: self._pass is None, self._ranks.timeout.total_seconds())
            adding = getattr(current_autograd_node(), "variable", None) is item.info.param
            if self._pass is not None and item.lazy is not None and adding and item.info not in self._tensor_hooked:
                # Autograd is adding to it: the gradient has come twice, or `set_` has made a new accumulator.
                item.lazy.fetch = partial(torch.zeros_like, item.info.on_meta(), device=item.info.device)
                item.lazy = None
                self.watch_arrivals()
            elif self._pass is not None and self._pass.reduces:
                raise RuntimeError(
                    f"{item.info.name}.grad was used during backward, while it is being reduced. Use it after "
                    "backward, or give the parameter a register_post_accumulate_grad_hook, which keeps it unsharded."
                )
            yield
            if self._pass is not None and item.lazy is not None and type(item.lazy) is not LazyGrad:
                settle([item])
                item.user_owned = True

    def _arriving(self, item: Gradient, grads: tuple[Tensor | None]) -> None:
        if self._pass is None:
            self._before_stray()
        if self._pass is None or item.user_owned or grads[0] is None:
            return
        if torch.is_grad_enabled() and not self._pass.reduces:
            item.hand_over()
            item.user_owned = True
        elif item.lazy is not None:
            # Otherwise autograd would add to the `LazyGrad`.
            with DisableTorchFunctionSubclass():
                item.info.param._grad = None

    def _collect(self, bucket: Bucket, item: Gradient, *from_hook: Any) -> None:
        if (current := self._pass) is None:
            return
        info, param = item.info, item.info.param
        with DisableTorchFunctionSubclass():
            grad = None if (shown := param._grad) is item.lazy else shown
            if info in current.halves:
                half = self._pop_half(info)
                grad = half if grad is None else grad.add_(half)
            if (
                grad is not None
                and grad.requires_grad
                and not (current.reduces or item.user_owned or item.lazy is not None)
            ):
                item.user_owned = True  # With create_graph, `.grad` is part of a graph.
            if grad is not None and item.user_owned:
                param._grad = grad = grad.to(info.dtype)
            elif grad is not None:
                if item.lazy is None:
                    item.lazy = bucket.gradients.new_stand_in(item) if item.spare is None else item.spare
                param._grad, item.spare = item.lazy, None
        if grad is not None and (not item.user_owned or (current.reduces and current.last)):
            if item.user_owned:  # It is taken now, as DDP takes it: what later hooks do to the tensor isn't reduced.
                item.local = None
            bucket.gradients.add(item, grad)
            if current.reduces:
                current.contributed.add(info)
                current.unsent.add(bucket)
        if current.reduces and from_hook:
            current.arrivals[info] = len(current.arrivals) + 1
            if bucket in current.awaited:
                current.awaited[bucket].discard(info)
            if current.queue and not current.awaited[current.queue[0]]:
                self._send_queued(current, complete_only=True)

    def _pop_half(self, info: ParamInfo) -> Tensor:
        assert self._pass is not None
        half, producer = self._pass.halves.pop(info)
        # Autograd orders streams only for the gradients that pass through it.
        if producer is not None and producer != cuda_current_stream(producer[1]):
            stream = current_stream(half.device)
            stream.wait_stream(stream_with(producer))
            half.record_stream(stream)
        return half

    def _send_queued(self, current: _Pass, complete_only: bool) -> None:
        try:
            while current.queue and not (complete_only and current.awaited[current.queue[0]]):
                if not self._ranks.schedule.reduce():
                    return
        except GaveUp:  # The pass has failed on another rank. The next sync point raises on all ranks.
            current.queue.clear()

    def _send_next(self, current: _Pass) -> None:
        # A schedule that was learnt from a pass with more buckets asks for too many reductions, on all ranks alike.
        if current.queue:
            self._send(current, current.queue[0])
            current.queue.popleft()

    @torch.no_grad()
    def _send(self, current: _Pass, bucket: Bucket) -> None:
        assert isinstance(bucket.gradients, ShardedGradients)
        current.wait(leave=self._in_flight - 1)
        current.reductions.append(bucket.gradients.reduce(current.last, bucket in current.sent, self._has_failed))
        current.sent.add(bucket)
        current.unsent.discard(bucket)

    @torch.no_grad()
    def _finish_reducing(self, current: _Pass) -> None:
        self._send_queued(current, complete_only=False)
        sharded = [(b, b.gradients) for b in self._buckets if isinstance(b.gradients, ShardedGradients)]
        (norms_read,), contributed, arrivals, unsent, read = self._control.highest(
            SyncPoint.BACKWARD_END,
            [self._norms.was_read],
            [item.info in current.contributed for item in self._gradients],
            [current.arrivals.get(item.info, 0) for item in self._gradients],
            [bucket in current.unsent for bucket in self._buckets],
            [gradients.was_read for _, gradients in sharded],
        )
        # Reductions that were put off, and gradients that came late, twice or unexpectedly, on any rank.
        for bucket, late in zip(self._buckets, unsent, strict=True):
            if late or bucket in current.queue:
                self._send(current, bucket)
        current.wait(leave=0)
        self._stores.finish()

        infos = [item.info for item in self._gradients]
        present = {*compress(infos, contributed)}
        for (bucket, gradients), was_read in zip(sharded, read, strict=True):
            gradients.end_reduction(present, current.last, bool(was_read) and bucket in current.sent)
        self._norms.after_reduction(current.last, bool(norms_read))
        if current.last:
            self._reduce_sparse()
        if arrivals != self._arrivals:
            self._arrivals, self._expected = arrivals, {*compress(infos, arrivals)}
            arrival = dict(zip(infos, arrivals, strict=True))
            self._order.sort(key=lambda bucket: max(arrival[info] for info in bucket.infos))

    def _reduce_sparse(self) -> None:
        for param in self._sparse:
            mine = None if param.grad is None else param.grad.cpu()
            grads = [grad for grad in self._ranks.host_gather(mine) if grad is not None]
            if grads:
                param.grad = (sum(grads[1:], grads[0]) / self._ranks.world).to(param.device)


def _wire_dtype(bucket: Bucket, narrow: bool) -> torch.dtype:
    """A split weight's gradient may travel in its 16 bits, but a sum of micro-batches may not."""
    half = bucket.weights.half_dtype
    if half is not None and bucket.weights.split_everywhere and narrow:
        return half
    return bucket.infos[0].dtype
