"""torch.compile keeps weights sharded and in 16 bits, compiles once, and gives the results that eager code does."""

from functools import partial

import pytest
from support.cases import slow
from support.compiling import (
    Tower,
    Watched,
    in_place_blocks,
    in_place_model,
    results,
    wrapped_blocks,
    wrapped_model,
)
from support.fitting import assert_close, fit, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import Llama

FP32, BF16 = "32-true", "bf16-mixed"
stage_2 = partial(speed, "speed_stage_2", min_sharded_size=40)


def compare(compile, model=Tower, strategy=stage_3, precision=BF16, task=Watched, tolerance=1e-5, trainer=None, **how):
    """Returns the compiled task and the eager one. In 16 bits, DDP's casts round ties in another way than we do."""
    options = {"precision": precision, "max_steps": 3} | (trainer or {})
    eager = fit(task(model), strategy(fuse=False), **options)
    expected = fit(task(model), oracle(), **options) if precision == FP32 else eager
    compiled = compile(task(model), **{"backend": "aot_eager", "fullgraph": True} | how)
    fit(compiled, strategy(fuse=False), **options)
    assert_close(results(getattr(compiled, "_orig_mod", compiled)), results(expected), tolerance)
    return compiled, eager


def check(*args, graphs=1, **kwargs):
    compiled, eager = compare(*args, **kwargs)
    assert len(compiled.guarded) == len(eager.guarded)
    assert not compiled.ordinary
    assert compiled.most_gathered <= eager.most_gathered
    assert set(compiled.graphs) == {graphs or compiled.graphs[0]} != {0}
    return compiled


@pytest.mark.parametrize(
    ("compile", "strategy", "precision"),
    [
        (in_place_blocks, stage_3, BF16),
        (wrapped_blocks, stage_3, FP32),
        (in_place_model, stage_3, FP32),
        (wrapped_model, stage_3, BF16),
        (wrapped_blocks, stage_2, BF16),
        (in_place_model, stage_2, BF16),
        slow(wrapped_model, stage_2, FP32),
    ],
)
def test_weights_stay_sharded_and_all_blocks_share_one_graph(compile, strategy, precision):
    on_live_ranks(2, lambda: check(compile, strategy=strategy, precision=precision) and None)


@pytest.mark.parametrize(
    ("compile", "backend"),
    [
        (in_place_blocks, "aot_eager"),
        slow(wrapped_model, "aot_eager"),
        slow(wrapped_blocks, "eager"),
        slow(in_place_model, "eager"),
    ],
)
def test_first_step_of_a_llama_is_that_of_compiled_ddp(compile, backend):
    """A compiler's 16-bit attention isn't eager's. Weights that start in 16 bits leave no tie to round."""

    def run():
        tasks = [
            fit(compile(Watched(lambda: Llama().bfloat16().float()), backend=backend), s, precision=BF16, max_steps=1)
            for s in (stage_3(fuse=False), oracle())
        ]
        assert_close(*map(results, tasks))
        assert (tasks[0].graphs, tasks[0].ordinary) == ([1], set())

    on_live_ranks(2, run)
