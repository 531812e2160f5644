"""Ranks that leave out a backward pass go on, and ranks that run out of batches get an error. None waits for ever."""

from functools import partial

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from support.fitting import adamw, assert_close, oracle
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet
from support.optimizers import unknown
from support.ranks import on_ranks, rank
from support.weaving import batch, launched, set_up, speed, state_of, train

# For each rank, the micro-batches whose backward pass it leaves out. A step has two.
SKIPS = [{4}, {0, 1, 3}]


def skipping(fabric, kind, make_optimizer, clip, closure, local):
    """DDP would hang, so it is given a loss of zero."""
    model, optimizer = set_up(fabric, kind, make_optimizer)

    def passes(step):
        for index in (2 * step, 2 * step + 1):
            with fabric.no_backward_sync(model, enabled=local and index % 2 == 0):
                loss = model(*batch(model, index))
                if index not in SKIPS[rank()] or not hasattr(fabric.strategy, "config"):
                    fabric.backward(loss * (index not in SKIPS[rank()]))
        if not local:
            fabric.all_reduce(loss.detach())
        if clip:
            fabric.clip_gradients(model, optimizer, **clip)

    for step in range(4):
        optimizer.step(partial(passes, step) if closure else passes(step))
        optimizer.zero_grad()
    return state_of(model, optimizer)


def fp16():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**8))}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, 0.9)


@pytest.mark.parametrize(
    ("mode", "options", "tolerance", "case"),
    [
        ("speed", dict, 1e-5, (ConvNet, adamw, {"max_norm": 0.3}, False, True)),
        ("stage 3", dict, 1e-5, (ConvNet, adamw, {"clip_val": 0.05}, False, False)),
        ("stage 3, kept", dict, 1e-5, (MLP, adamw, None, True, True)),
        ("speed", dict, 1e-5, (MLP, unknown, {"max_norm": 0.3, "norm_type": 1}, False, True)),
        ("speed", fp16, 2e-3, (MLP, sgd, None, False, True)),
    ],
    ids=["local sums", "stage 3", "closure", "replicated optimizer", "loss scale"],
)
def test_a_rank_that_leaves_out_backward_contributes_zero(mode, options, tolerance, case):
    def check():
        expected = skipping(launched(oracle(), **options()), *case)
        assert_close(skipping(fabric := launched(speed(mode), **options()), *case), expected, tolerance)
        fabric.strategy.teardown()

    on_live_ranks(2, check, timeout=90)


def test_stage_3_refuses_a_pass_that_only_some_ranks_keep_local():
    def check():
        with pytest.raises(RuntimeError, match="accumulate_locally=True"):
            model, _ = set_up(fabric := launched(speed("stage 3")))
            with fabric.no_backward_sync(model, enabled=rank() == 0):
                fabric.backward(model(*batch(model, 0)))

    on_ranks(2, check, timeout=90)


def test_a_rank_with_fewer_batches_gets_an_error_in_fabrics_collectives(tmp_path):
    def check():
        for kind, mode in (MLP, "speed"), (ConvNet, "stage 3"):
            fabric = launched(speed(mode, checkpoint="sharded"))
            model, optimizer = set_up(fabric, kind)
            for collective in (
                fabric.barrier,
                partial(fabric.broadcast, 1),
                partial(fabric.all_reduce, 1.0),
                partial(fabric.all_gather, 1.0),
                partial(fabric.save, tmp_path / "saved", {"model": model}),
                partial(fabric.load, tmp_path / "saved", {"model": model}),
            ):
                with pytest.raises(RuntimeError, match=r"out of step.*collective of Fabric's.*same number of batches"):
                    train(fabric, model, optimizer, range(1 + rank()))
                    collective()

    on_ranks(2, check, timeout=90)
