"""What an ordinary step waits for, and what runs beside what. These are counts on the simulated GPU, and no times."""

import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from gpu.simulator import probes
from support.fitting import STAGES, Task, assert_close, fit, speed, stage_3
from support.gpus import accelerator, needs_simulator, on_gpus, on_live_gpus
from support.models import MLP, ConvNet
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from speed_strategy.zero.comm import groups
from speed_strategy.zero.offload import pipeline

pytestmark = [pytest.mark.gpu, needs_simulator]


class Deep(MLP):
    def __init__(self):
        super().__init__()
        self.blocks.extend(nn.Linear(33, 33) for _ in range(3))


class Recorded(Task):
    """What is `logged` in its fifth step and up to the next, and the profiler's `labels` there."""

    def on_train_start(self):
        batches = [self.model.batch(torch.Generator().manual_seed(seed)) for seed in range(6)]
        self.batches = self.trainer.strategy.batch_to_device(batches)
        self.recording = ExitStack()

    def train_dataloader(self):
        return DataLoader(range(100), batch_size=None)

    def training_step(self, _, batch_idx):
        return self.model(*self.batches[batch_idx])

    def on_train_batch_start(self, batch, index):
        if index == 4:
            self.profiler = self.recording.enter_context(profile(activities=[ProfilerActivity.CPU]))
            self.logged = self.recording.enter_context(probes.recording())
        if index == 5:
            self.recording.close()
            self.labels = Counter(event.name for event in self.profiler.events() if event.name.startswith("speed::"))


def trained(task, strategy, precision="bf16-mixed"):
    with probes.lazy_loading(False):
        return fit(task, strategy, accelerator=accelerator(), precision=precision, gradient_clip_val=1, max_steps=6)


@pytest.mark.parametrize(("name", "precision"), [*zip(STAGES, ("bf16-mixed", "16-mixed", "32-true"), strict=True)])
@pytest.mark.parametrize("layout", ["one", "nccl"])
def test_the_host_never_waits_at_stages_1_and_2(layout, name, precision):
    def run():
        assert trained(Recorded(), speed(name), precision).logged.waits == []

    on_live_gpus(layout, run)


def test_stage_3_never_drains_the_queue_and_votes_no_more_for_a_deeper_model():
    def run():
        shallow, deep = (trained(Recorded(model), stage_3()) for model in (MLP, Deep))
        for task in shallow, deep:
            assert set(task.logged.waits) == {probes.Wait("event", drains=False)}
            assert len(task.logged.waits) <= 2 * len(task.model.blocks)
        assert deep.labels["speed::vote"] == shallow.labels["speed::vote"]
        return set(deep.labels)

    phases = {"forward", "backward", "finish_backward", "clip", "step", "update"}
    traffic = {"all_gather", "reduce_scatter", "all_reduce", "agree", "vote"}
    assert on_live_gpus("nccl", run)[0] == {f"speed::{name}" for name in phases | traffic}


def test_only_a_model_with_buffers_broadcasts_in_each_step():
    def run():
        return [trained(Recorded(model), speed()).labels["speed::broadcast"] for model in (MLP, ConvNet)]

    assert on_live_gpus("nccl", run) == [[0, 1]] * 2


class HoldsUpAnAllGather(Task):
    """`seen` is whether the first layer ran while the last all-gather before it was held up, in the fifth step."""

    def on_train_start(self):
        self.holding, self.issued, self.counts = ExitStack(), 0, []
        self.model.first.register_forward_hook(self.after_first_layer)
        all_gather = groups.ProcessGroups.all_gather

        def held(*args):
            self.issued += 1
            if len(self.counts) == 4 and self.issued == self.counts[-1]:
                self.holding.enter_context(probes.stalled_collectives())
            return all_gather(*args)

        self.patch = mock.patch.object(groups.ProcessGroups, "all_gather", held)
        self.patch.start()

    def on_train_end(self):
        self.patch.stop()

    def on_before_optimizer_step(self, _):
        self.issued = 0

    def after_first_layer(self, *_):
        if len(self.counts) == 4:
            assert self.issued == self.counts[-1]
            computed, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + 20
            while not computed.query() and time.monotonic() < deadline:
                time.sleep(0.01)
            self.seen.append(computed.query())
            self.holding.close()
        self.counts.append(self.issued)


@pytest.mark.parametrize("strategy", [speed, stage_3])
def test_a_forward_pass_starts_while_later_weights_are_on_their_way(strategy):
    def run():
        task = trained(HoldsUpAnAllGather(), strategy())
        assert task.seen == [True]
        assert_close(task.state_dict(), trained(Task(), strategy()).state_dict(), 0)

    on_live_gpus("nccl", run)


@pytest.mark.parametrize("mode", [{}, {"stage": 3, "min_sharded_size": 40, "offload_parameters": True}])
def test_offload_copies_through_pinned_memory_and_blocks_no_more_for_a_larger_model(mode):
    def run():
        pipeline.CHUNK_SIZE = 256
        shallow, deep = (trained(Recorded(model), speed(offload_optimizer=True, **mode)) for model in (MLP, Deep))
        assert len(deep.logged.copies) > len(shallow.logged.copies)
        assert all(copy.pinned or copy.bytes <= 8 for copy in deep.logged.copies)
        first, second = ([wait for wait in task.logged.waits if wait.kind != "event"] for task in (shallow, deep))
        assert first == second

    on_gpus("one", run)


def test_the_next_batch_is_on_its_way_while_the_cpu_steps_one():
    def run():
        pipeline.CHUNK_SIZE, requested = 256, []

        def double(values):
            requested.append(sum(not copy.to_device for copy in log.copies))
            values.mul_(2)

        tensor = torch.arange(1024.0, device="cuda")
        with probes.recording() as log:
            pipeline.stream([pipeline.Chunk([], [part], double) for part in tensor.split(128)], tensor.device)
        assert requested == [4, 4, 6, 6, 8, 8, 8, 8]
        assert [wait.kind for wait in log.waits] == ["event"] * 4
        assert tensor.tolist() == [*range(0, 2048, 2)]

    on_gpus("one", run)


def test_gradients_are_reduce_scattered_in_fp32_where_an_all_to_all_would_send_more():
    def run():
        near = trained(Recorded(), speed())
        groups.all_to_all_pays = lambda hosts: False
        far = trained(Recorded(), speed())
        all_to_all = {"all_to_all", "send", "recv"}
        assert all_to_all & {call.name for call in near.logged.collectives}
        assert not all_to_all & {call.name for call in far.logged.collectives}
        assert far.logged.waits == []
        assert_close(far.state_dict(), near.state_dict())

    on_gpus("nccl", run)
