import logging
import os
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import each_once
from support.fitting import BEYOND_STAGE_2, assert_close, fit, oracle, outcome, speed
from support.live_ranks import on_live_ranks, once
from support.long_sequences import LongLlama, long_task, offloading_small_tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

from speed_strategy import _logging
from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.zero import recompute
from speed_strategy.zero.offload.activations import ActivationOffload, ActivationStore
from speed_strategy.zero.offload.placement import Disk
from speed_strategy.zero.params.handle import saving_references

MODES = {"stage 2": {}, "stage 1, in tiles": {"stage": 1, "tile_mlps": 16}, "auto": {"stage": "auto"}}
MODES["stage 3"] = BEYOND_STAGE_2["stage 3, all in a file"]


@pytest.fixture
def offload(tmp_path):
    with offloading_small_tensors():
        yield (made := ActivationOffload(ActivationStore(torch.device("cpu"), str(tmp_path))))
    made.store.close()


@each_once(mode=MODES, reentrant=[None, False, True])
def test_offloading_matches_ddp(mode, reentrant):
    def run():
        task = partial(long_task, lora=True, dropout=0.0 if "tiles" in mode else 0.2)
        expected = once(lambda: outcome(fit(task(), oracle(), max_steps=3)), "tiles" in mode)
        options = MODES[mode] | {"offload_activations": True, "nvme_path": "."}
        strategy = speed(**options, activation_checkpointing=reentrant is None)
        with offloading_small_tensors() as fetched:
            assert_close(outcome(fit(task(reentrant=reentrant), strategy, max_steps=3)), expected)
        # transformers makes the first block's input a leaf that gets a gradient.
        assert len(fetched) == 3 * (3 if reentrant is None else 2)

    on_live_ranks(2, run)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_no_block_keeps_its_input_in_memory_and_backward_reads_one_ahead(offload, reentrant):
    model, inputs, ahead = LongLlama(reentrant=reentrant, layers=5), [], []
    recompute(model, SpeedConfig(activation_checkpointing=reentrant is None, offload_activations=True))
    for block in model.inner.model.layers:
        block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    with offload.saving(saving_references()):
        loss = model(*model.batch(torch.Generator()))
    offload.store.close()
    assert [storage() for storage in inputs[1:]] == [None] * 4
    with offloading_small_tensors() as fetched:
        for block in model.inner.model.layers:
            block.input_layernorm.register_forward_pre_hook(lambda *_: ahead.append(len(fetched)))
        loss.backward()
    assert ahead[:3] == [2, 3, 4]


def through_checkpoints(input, shared):
    def block(hidden, other, same):
        return (hidden.sin() * other * (2 if other is same else 1)).transpose(0, 1)

    for _ in range(3):
        input = checkpoint(block, input, shared, shared, use_reentrant=False)
    return input.square().sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_strided_and_shared_inputs_come_back_for_each_pass(offload, dtype):
    leaves = [torch.randn(9, 9, 5, dtype=dtype, requires_grad=True) for _ in range(2)]

    def loss():
        return through_checkpoints(leaves[0].transpose(0, 1) * 2, leaves[1].cos())

    expected = torch.autograd.grad(loss(), leaves)
    with offload.saving(saving_references()):
        offloaded = loss()
    for _ in range(2):
        assert_close(torch.autograd.grad(offloaded, leaves, retain_graph=True), expected, 0)


def test_our_checkpoint_repeats_with_one_tensor_where_it_had_one(offload):
    attention, input = nn.MultiheadAttention(8, 2), torch.randn(9, 2, 8, requires_grad=True)

    def loss():
        return attention(hidden := input * 2, hidden, hidden)[0].square().sum()

    expected = torch.autograd.grad(loss(), input)
    recompute(attention, SpeedConfig(activation_checkpointing="MultiheadAttention", offload_activations=True))
    with offload.saving(saving_references()):
        offloaded = loss()
    assert_close(torch.autograd.grad(offloaded, input), expected)


def test_an_input_that_is_changed_afterwards_is_an_error_as_in_torch(offload):
    hidden = torch.randn(100, requires_grad=True) * 2
    with offload.saving(saving_references()):
        loss = checkpoint(torch.sin, hidden, use_reentrant=False).sum()
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: a checkpoint's input"):
        loss.backward()


def test_batches_of_other_lengths_use_the_same_part_of_the_file(offload):
    sizes = []
    for length in (4000, 3900, 3300, 3970):
        with offload.saving(saving_references()):
            loss = checkpoint(torch.sin, torch.randn(length, requires_grad=True) * 2, use_reentrant=False).sum()
        loss.backward()
        offload.store.close()
        sizes.append(os.fstat(offload.store._disk._file.fileno()).st_size)
    assert len(set(sizes)) == 1


def test_a_failed_write_ends_the_forward_pass(offload):
    full = patch.object(Disk, "transfer", side_effect=OSError("No space"))
    with full, pytest.raises(OSError, match="No space"), offload.saving(saving_references()):
        checkpoint(torch.sin, torch.randn(100, requires_grad=True) * 2, use_reentrant=False)


def test_a_run_without_checkpoints_is_told(caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(_logging, "_given", set())
    with caplog.at_level(logging.WARNING):
        fit(long_task(), speed(offload_activations=True, nvme_path=tmp_path), max_steps=1)
    assert "Add activation_checkpointing" in caplog.text


def test_deepspeeds_cpu_checkpointing_turns_it_on():
    section = {"cpu_checkpointing": True, "partition_activations": True}
    config, translation = configure({}, {"activation_checkpointing": section})
    assert config.offload_activations
    assert translation.source.ignored == ["activation_checkpointing.partition_activations"]
    assert [configure({"cpu_checkpointing": each})[0].offload_activations for each in (True, False)] == [True, False]
