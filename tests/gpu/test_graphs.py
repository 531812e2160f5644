"""`cuda_graphs=True`, against the same fit without it."""

import array
import copy
import ctypes
import gc
import itertools
import logging
import multiprocessing
import os
import random
import sys
import threading
import time
import weakref
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import markupsafe
import numpy as np
import pytest
import tokenizers
import torch
import yaml
from support.cases import each_once, slow
from support.families import build
from support.fitting import Task, assert_close, fit, outcome, speed, stage_3
from support.gpus import accelerator, on_gpus, on_live_gpus
from support.models import MLP, Llama
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

from speed_strategy.ops import rms_norm
from speed_strategy.zero.graphs import block as graphs
from speed_strategy.zero.graphs.calls import NotCapturable
from speed_strategy.zero.graphs.snapshot import Snapshot

pytestmark = pytest.mark.gpu

STEPS = 6
GAIN = 1.0


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.inner, self.outer, self.unused = nn.Linear(33, 16), nn.Linear(16, 33), nn.Linear(2, 2)
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.extra, self.settings, self.calls, self.kept = extra, SimpleNamespace(gain=1.0), 0, []

    def forward(self, hidden):
        change = self.outer(self.drop(self.norm(self.inner(hidden))).tanh())
        return self.extra(self, hidden + change * self.settings.gain * GAIN)


def unchanged(block, hidden):
    return hidden


class Blocks(MLP):
    def __init__(self, extra=unchanged):
        super().__init__()
        self.blocks = nn.ModuleList(Block(extra) for _ in range(2))

    def hidden(self, hidden):
        for block in self.blocks:
            hidden = block(hidden.float())
        return hidden


class Counted(Task):
    def on_fit_start(self):
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)

    def on_train_end(self):
        blocks = self.trainer.strategy.runtime.engine.graphs
        self.replays = sum(block.replays for block in blocks.blocks) if blocks else 0


def compare(make_task, strategy=speed, tolerance=1e-5, **options):
    """How many calls were replayed, and what was said of the others."""
    options = {"accelerator": accelerator(), "max_steps": STEPS, "gradient_clip_val": 1.0} | options
    expected = outcome(fit(make_task(), strategy(), **options))
    with patch.object(graphs, "notice") as notice:
        task = fit(make_task(), strategy(cuda_graphs=True), **options)
    assert_close(outcome(task), expected, tolerance)
    assert all(module._compiled_call_impl is None for module in task.modules())
    return task.replays, " ".join(call.args[0] for call in notice.call_args_list)


@pytest.mark.parametrize(
    ("layout", "model", "precision", "micro_batches"),
    [
        ("one", Blocks, "32-true", 1),
        ("one", Blocks, "16-mixed", 2),
        slow("one", Llama, "bf16-mixed", 2),
        ("nccl", Llama, "bf16-mixed", 1),
    ],
)
def test_blocks_are_replayed_from_their_third_call_to_the_same_result(layout, model, precision, micro_batches):
    options = {"precision": precision, "accumulate_grad_batches": micro_batches}
    for replays, said in on_live_gpus(layout, lambda: compare(lambda: Counted(model), **options)):
        assert (replays, said) == (2 * (STEPS * micro_batches - 2), "")


def count_calls(block, hidden):
    block.calls += 1
    return hidden * (1 + block.calls % 2)


def keep(block, hidden):
    block.kept.append(hidden.detach())
    return hidden


def hook(block, hidden):
    hidden.register_hook(lambda grad: grad * 2)
    return hidden


def not_repeatable():
    """Additions to a forward pass, each with the reason that a replay is refused. They are made on the rank."""
    file, sparse, clock = "gain", torch.eye(8).to_sparse(), ctypes.CDLL(None).clock
    ticks, on_host, now = itertools.cycle([1, 2, 3]), torch.ones(()), partial(time.time)
    return [
        (lambda _, hidden: hidden * 2 if hidden.sum() > 0 else hidden, "waits for the GPU"),
        (lambda _, hidden: hidden + hidden[hidden > 0].mean(), "waits for the GPU"),
        (lambda _, hidden: hidden * 2 if random.random() < 0.5 else hidden, "random numbers on the host"),
        (lambda _, hidden: hidden * 2 if np.random.rand() < 0.5 else hidden, "random numbers on the host"),
        (lambda _, hidden: hidden * 2 if torch.rand(()) < 0.5 else hidden, "on the host"),
        (lambda _, hidden: hidden * next(ticks), "when ticks changes"),
        (lambda _, hidden: hidden.clamp(max=1e6 + id(hidden)), "other numbers"),
        (lambda _, hidden: hidden * 2 if torch.cuda.memory_stats() else hidden, "memory.memory_stats"),
        (lambda _, hidden: hidden * 2 if torch.initial_seed() else hidden, "calls torch.random.initial_seed"),
        (lambda _, hidden: hidden * 2 if np.geterr() else hidden, "geterr"),
        (lambda _, hidden: hidden * 2 if gc.get_threshold() else hidden, "calls gc.get_threshold"),
        (lambda _, hidden: hidden * 2 if dict(os.environ.items()) else hidden, "all environment variables"),
        (lambda _, hidden: hidden * 2 if clock() < 0 else hidden, "when clock changes"),
        (lambda _, hidden: hidden * 2 if yaml._yaml.get_version() else hidden, "when get_version changes"),
        (lambda _, hidden: hidden * 2 if time.time() < 0 else hidden, "calls time.time"),
        (lambda _, hidden: hidden * 2 if now() < 0 else hidden, "calls time.time"),
        (lambda _, hidden: hidden * 2 if datetime.now().year < 0 else hidden, "calls datetime.datetime.now"),
        (lambda _, hidden: hidden * 2 if os.path.exists(file) else hidden, "calls genericpath.exists"),
        (lambda _, hidden: hidden * float(Path(file).read_text()), "which a replay would leave out"),
        (lambda _, hidden: hidden * 2 if markupsafe.escape("<") else hidden, "calls markupsafe"),
        (lambda _, hidden: hidden * on_host.tolist(), "reads a tensor on the host"),
        (lambda _, hidden: hidden if sparse.is_sparse else None, "sparse tensor"),
        (count_calls, "changes an attribute of self"),
        (keep, "changes self.kept"),
        (hook, "hook on a tensor"),
    ]


NOT_REPEATABLE = 25


@pytest.mark.parametrize("case", range(NOT_REPEATABLE))
def test_forward_that_a_replay_would_not_repeat_runs_eagerly(case):
    def run():
        Path("gain").write_text("0.5")
        cases = not_repeatable()
        assert len(cases) == NOT_REPEATABLE
        extra, why = cases[case]
        replays, said = compare(partial(Counted, partial(Blocks, extra)))
        assert replays == 0 and why in said, (why, said)

    on_live_gpus("one", run)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.drop, "p", 0.6),
        lambda block: setattr(block.settings, "gain", 0.5),
        lambda block: block.forward.__globals__.update(GAIN=0.5),
        lambda block: block.norm.eval(),
        lambda block: block.inner.requires_grad_(False),
        lambda block: setattr(block.norm.running_mean, "data", torch.ones_like(block.norm.running_mean)),
        lambda block: block.inner.weight.detach().mul_(2),
    ],
    ids=["attribute", "nested attribute", "global", "eval", "frozen", "rebound", "weight written"],
)
def test_change_after_the_capture_is_followed(change):
    class Changes(Counted):
        def on_train_batch_start(self, _, index):
            if index == 0:
                self.model.blocks[0].forward.__globals__["GAIN"] = 1.0
            if index == 3:
                change(self.model.blocks[0])

        def on_train_end(self):
            super().on_train_end()
            self.model.blocks[0].forward.__globals__["GAIN"] = 1.0

    ((replays, _),) = on_live_gpus("one", lambda: compare(lambda: Changes(Blocks), precision="bf16-mixed"))
    assert replays >= 6


@pytest.mark.parametrize(("before", "after"), [({}, {"GAIN": "0.5"}), ({"GAIN": "0.5"}, {"GAIN": "2"})], ids=str)
def test_change_of_an_environment_variable_is_followed(before, after):
    class Changes(Counted):
        def on_train_batch_start(self, _, index):
            os.environ.pop("GAIN", None)
            os.environ.update(after if index >= 3 else before)

    def run():
        with patch.dict(os.environ):
            return compare(lambda: Changes(partial(Blocks, lambda _, hidden: hidden * float(os.getenv("GAIN", 1)))))

    assert on_live_gpus("one", run) == [(6, "")]


def imports_sys():
    import sys as imported

    return len(imported.argv)


@pytest.mark.parametrize("state", ["sys.argv", "imported in the call", "module", "sampler", "logger", "bound method"])
def test_change_of_state_in_a_library_is_followed(state):
    def run():
        sampler, module = DistributedSampler(range(4), 1, 0), ModuleType("settings")
        logger, table = logging.Logger("settings"), {}
        look_up = table.get

        def set_argv(number):
            sys.argv[:] = ["-v"] * number

        read, write = {
            "sys.argv": (lambda: len(sys.argv), set_argv),
            "imported in the call": (imports_sys, set_argv),
            "module": (lambda: module.gain, partial(setattr, module, "gain")),
            "sampler": (lambda: sampler.epoch, sampler.set_epoch),
            "logger": (lambda: logger.level, logger.setLevel),
            "bound method": (lambda: look_up("gain"), partial(table.__setitem__, "gain")),
        }[state]

        class Changes(Counted):
            def on_train_batch_start(self, _, index):
                write(2 if index >= 3 else 1)

        with patch.object(sys, "argv", []):
            assert compare(partial(Changes, partial(Blocks, lambda _, hidden: hidden / read()))) == (6, "")

    on_live_gpus("one", run)


def test_change_of_the_attention_kernel_is_noticed():
    snapshot = Snapshot(Block(unchanged))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert snapshot.change() == "one of torch's global settings"


@each_once(family=["gpt2", "bert", "qwen3", "gemma2", "phi3", "gpt_neox"], fuse=[True, False])
def test_blocks_of_transformers_are_captured(family, fuse):
    class Family(Llama):
        def __init__(self):
            super().__init__()
            self.llama = build(family, use_cache=False)

    strategy = partial(speed, fuse=fuse)
    assert on_live_gpus("one", lambda: compare(lambda: Counted(Family), strategy, max_steps=3)) == [(2, "")]


def test_kernel_of_a_custom_op_may_call_anything():
    def run():
        with torch.library._scoped_library("graphs_test", "DEF") as library:
            library.define("timed(Tensor input) -> Tensor")
            library.impl("timed", lambda input: input * bool(time.time()), "CUDA")
            model = partial(Blocks, lambda _, hidden: hidden + torch.ops.graphs_test.timed(hidden.detach()))
            return compare(lambda: Counted(model))

    assert on_live_gpus("one", run) == [(8, "")]


class Slotted:
    __slots__ = ("__weakref__", "gain")


@pytest.mark.parametrize(
    "hold",
    [lambda held: held, weakref.ref, lambda held: partial(getattr, held), lambda held: lambda default=held: default],
    ids=["slot", "weak reference", "partial", "default"],
)
def test_change_outside_any_dict_is_noticed(hold):
    settings = Slotted()
    snapshot = Snapshot(Block(hold(settings)))
    assert snapshot.change() is None
    settings.gain = 0.5
    assert snapshot.change().endswith(".gain")


@pytest.mark.parametrize(
    "make",
    [
        threading.Event,
        threading.local,
        partial(multiprocessing.Value, "d"),
        partial(array.array, "d"),
        bytearray,
        ctypes.c_double,
        tokenizers.models.BPE,
    ],
)
def test_object_whose_changes_would_not_show_is_refused(make):
    with pytest.raises(NotCapturable, match=r"no telling when self\.extra changes"):
        Snapshot(Block(make()))


def test_change_of_a_context_variable_is_noticed():
    snapshot = Snapshot(Block(gain := ContextVar("gain")))
    assert snapshot.change() is None
    gain.set(0.5)
    assert snapshot.change() == "self.extra"


def test_change_of_a_settings_class_is_followed():
    def make_task():
        class Settings:
            gain = 1.0

        class Changes(Counted):
            def on_train_batch_start(self, _, index):
                Settings.gain = 0.5 if index >= 3 else 1.0

        task = Changes(Blocks)
        task.model.blocks[0].settings = Settings()
        return task

    ((replays, _),) = on_live_gpus("one", lambda: compare(make_task))
    assert replays >= 6


def test_hook_added_after_the_capture_runs():
    class Hooks(Counted):
        def on_train_batch_start(self, _, index):
            if index == 4:
                self.model.blocks[0].inner.register_forward_hook(lambda *_: self.seen.append(1))

    ((replays, said),) = on_live_gpus("one", lambda: compare(lambda: Hooks(Blocks)))
    assert replays == 6 and "has hooks" in said


def test_new_shapes_run_eagerly_until_they_repeat():
    class Ragged(Counted):
        def loss(self, index):
            batch = self.model.batch(torch.Generator().manual_seed(index))
            return self.model(*(tensor[: 5 if index >= 3 else 8].cuda() for tensor in batch))

    ((replays, said),) = on_live_gpus("one", lambda: compare(lambda: Ragged(Blocks)))
    assert replays == 4 and "shapes" in said


def test_outputs_and_activations_outlive_later_calls():
    class Twice(Counted):
        def loss(self, index):
            first = self.model.hidden(torch.full((8, 33), index / 9, device="cuda").cumsum(0))
            self.seen.append(first.detach())
            return first.square().mean() + super().loss(index) + super().loss(index + 100)

    ((replays, _),) = on_live_gpus("one", lambda: compare(lambda: Twice(Blocks)))
    assert replays >= 18


def test_backward_twice_and_for_some_inputs_only():
    class Manual(Counted):
        def __init__(self):
            super().__init__(Blocks)
            self.automatic_optimization = False

        def training_step(self, _, index):
            self.optimizers().zero_grad()
            loss = self.loss(index)
            self.manual_backward(loss, retain_graph=True, inputs=[self.model.first.bias])
            self.manual_backward(loss * 2)
            self.optimizers().step()

    ((replays, _),) = on_live_gpus("one", lambda: compare(Manual, precision="bf16-mixed", gradient_clip_val=None))
    assert replays == 8


def test_weight_that_changes_between_the_passes_is_an_error_as_in_an_eager_call():
    class Meddles(Counted):
        def on_before_backward(self, _):
            if self.global_step == 3:
                self.model.blocks[0].outer.weight.detach().mul_(2)

    def run():
        for on in (False, True):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                fit(Meddles(Blocks), speed(cuda_graphs=on), accelerator=accelerator(), max_steps=STEPS)

    on_live_gpus("one", run)


def test_weights_under_an_unused_output_get_no_gradient():
    def two_outputs(block, hidden):
        return {"hidden": hidden, "side": block.unused(hidden[:, :2]), "note": None}

    class Sides(Blocks):
        def hidden(self, hidden):
            return self.blocks[1](self.blocks[0](hidden)["hidden"])["hidden"]

    assert on_live_gpus("one", lambda: compare(lambda: Counted(partial(Sides, two_outputs)))) == [(8, "")]


def test_gradient_penalty_runs_eagerly():
    class Penalised(Counted):
        def loss(self, index):
            loss = super().loss(index)
            (grad,) = torch.autograd.grad(loss, self.model.first.bias, create_graph=True)
            return loss + grad.square().sum()

    ((replays, said),) = on_live_gpus("one", lambda: compare(lambda: Penalised(Blocks)))
    assert replays == 0 and "differentiated again" in said


def test_checkpointed_and_sharded_blocks_run_eagerly():
    class Checkpointed(Blocks):
        def hidden(self, hidden):
            return checkpoint(
                self.blocks[1], checkpoint(self.blocks[0], hidden, use_reentrant=True), use_reentrant=False
            )

    def run():
        return [
            compare(lambda: Counted(Checkpointed), max_steps=3),
            compare(lambda: Counted(Blocks), partial(speed, activation_checkpointing=True), max_steps=3),
            compare(
                lambda: Counted(Blocks), partial(stage_3, offload_optimizer=True, offload_parameters=True), max_steps=3
            ),
        ]

    (results,) = on_live_gpus("one", run)
    for (replays, said), why in zip(results, ("checkpointed", "checkpointed", "stage 3"), strict=True):
        assert replays == 0 and why in said


class Litter:
    """Waits for the GPU whenever the garbage collector runs, by leaving another of its kind."""

    def __init__(self, wanted):
        self.cycle, self.wanted = self, wanted

    def __del__(self):
        torch.cuda.synchronize()
        if self.wanted:
            Litter(self.wanted)


def test_finalizers_of_other_objects_do_not_disturb_a_capture():
    def run():
        Litter(wanted := [True])
        try:
            return compare(lambda: Counted(Blocks), max_steps=3)
        finally:
            wanted.clear()
            gc.collect()

    assert on_gpus("one", run) == [(2, "")]


def test_block_that_ends_in_a_custom_function_is_replayed():
    model = partial(Blocks, lambda _, hidden: rms_norm(hidden))
    assert on_live_gpus("one", lambda: compare(lambda: Counted(model), max_steps=3)) == [(2, "")]


def test_copies_of_a_graphed_model_are_plain():
    class Copies(Counted):
        def on_train_batch_end(self, *_):
            twin = copy.deepcopy(self.model)
            assert twin.blocks[0]._compiled_call_impl is None
            with torch.no_grad():
                self.seen.append(twin.eval().hidden(torch.ones(8, 33, device="cuda")))

    assert on_live_gpus("one", lambda: compare(lambda: Copies(Blocks), precision="bf16-mixed")) == [(8, "")]
