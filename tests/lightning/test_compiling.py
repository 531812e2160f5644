"""torch.compile keeps weights sharded and in 16 bits, compiles once, and gives the results that eager code does."""

import os
from functools import partial
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.cases import slow
from support.compiling import (
    BF16,
    FP32,
    Tower,
    Watched,
    check,
    compare,
    compiled_forwards,
    graphs_compiled,
    in_place_blocks,
    in_place_model,
    one_block,
    results,
    stage_1,
    stage_2,
    take_cache_counts,
    without_ties,
    wrapped_blocks,
    wrapped_model,
)
from support.fitting import Task, assert_close, fit, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import Llama
from support.ranks import on_ranks, rank
from support.saving import SaveAt
from torch import nn
from torch._dynamo import compiled_autograd

from speed_strategy import _compat, gathered, ops


@pytest.mark.parametrize(
    ("compile", "strategy", "precision"),
    [
        (in_place_blocks, stage_3, BF16),
        (compiled_forwards, stage_3, FP32),
        (wrapped_blocks, stage_2, BF16),
        (wrapped_model, stage_3, FP32),
        slow(wrapped_blocks, stage_3, FP32),
        slow(compiled_forwards, stage_1, BF16),
        slow(in_place_model, stage_3, BF16),
        slow(in_place_model, stage_2, BF16),
        slow(wrapped_model, stage_2, FP32),
    ],
)
def test_weights_stay_sharded_and_all_blocks_share_one_graph(compile, strategy, precision):
    on_live_ranks(2, lambda: check(compile, strategy=strategy, precision=precision))


@pytest.mark.parametrize("compile", [in_place_blocks, slow(wrapped_model)])
def test_one_device_keeps_its_weights_in_16_bits(compile):
    on_live_ranks(1, lambda: check(compile, strategy=speed))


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
    """A compiler's 16-bit attention isn't eager's."""

    def run():
        tasks = [
            fit(compile(Watched(without_ties(Llama)), backend=backend), s, precision=BF16, max_steps=1)
            for s in (stage_3(fuse=False), oracle())
        ]
        assert_close(*map(results, tasks))
        assert (tasks[0].graphs, tasks[0].ordinary) == ([1], set())

    on_live_ranks(2, run)


@pytest.mark.parametrize(
    ("compile", "strategy"),
    [
        (one_block, stage_3),
        slow(compiled_forwards, stage_3),
        slow(in_place_blocks, stage_2),
        slow(in_place_model, stage_2),
    ],
)
def test_fused_llama_with_compiled_parts_matches_ddp(compile, strategy):
    def run():
        model = partial(Llama, layers=4)
        task = fit(compile(Watched(model), backend="aot_eager", fullgraph=True), strategy(), max_steps=3)
        assert_close(results(task), results(fit(Watched(model), oracle(), max_steps=3)))
        assert (task.graphs, task.ordinary) == ([1, 1, 1], set())

    on_live_ranks(2, run)


def head_loss(hidden, weight, tokens):
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1), tokens.flip(1).flatten())


def transposed_loss(hidden, transposed, tokens):
    return F.cross_entropy((hidden @ transposed).flatten(0, 1), tokens.flip(1).flatten())


def fused_loss(hidden, weight, tokens):
    return ops.linear_cross_entropy(hidden, weight, tokens.flip(1))


def module_loss(hidden, head, tokens):
    return F.cross_entropy(head(hidden).flatten(0, 1), tokens.flip(1).flatten())


@pytest.mark.parametrize(
    ("loss", "argument", "options"),
    [
        (head_loss, attrgetter("weight"), {"strategy": stage_2}),
        (transposed_loss, attrgetter("weight.T"), {"precision": FP32}),
        slow(head_loss, attrgetter("weight"), {}),
        slow(fused_loss, attrgetter("weight"), {}),
        slow(module_loss, lambda head: head, {}),
    ],
)
def test_function_that_is_given_a_weight(loss, argument, options):
    class Untied(Tower):
        def __init__(self):
            super().__init__()
            self.lm_head, self.function = nn.Linear(12, 47, bias=False), loss

        def loss(self, hidden, tokens):
            return self.function(hidden, argument(self.lm_head), tokens)

    def compile(task, **options):
        task.model.function = torch.compile(loss, **options)
        return task

    on_live_ranks(2, lambda: check(compile, Untied, **options))


@pytest.mark.parametrize("automatic", [True, slow(False)])
def test_compiled_lightning_module(automatic):
    class Steps(Watched):
        def __init__(self, model):
            super().__init__(model)
            self.automatic_optimization = automatic
            self.tokens = self.model.batch(torch.Generator().manual_seed(rank()))

        def training_step(self, *_):
            loss = self.model(*self.tokens)
            if not automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    on_live_ranks(2, lambda: check(torch.compile, task=Steps, fullgraph=False, graphs=None))


def test_compiling_in_the_middle_of_a_fit_and_reading_weights_compiles_once():
    def compile(task, **options):
        task.compile_now = partial(in_place_blocks, task, **options)
        return task

    class Reads(Watched):
        def on_train_batch_start(self, batch, index):
            if index == 1 and hasattr(self, "compile_now"):
                self.compile_now()
            # The first block is unsharded while it is compiled, and the last when it meets the graph.
            self.kept = self.model.blocks[{1: 0, 3: -1}[index]].up.weight.data if index in (1, 3) else None

    def run():
        for strategy in stage_3, stage_2:
            compiled, eager = compare(compile, strategy=strategy, task=Reads, trainer={"max_steps": 6})
            assert compiled.graphs == [0, 1, 1, 1, 1, 1]
            assert compiled.ordinary == eager.ordinary != set()

    on_live_ranks(2, run)


def test_blocks_that_are_compiled_during_the_fit_stay_checkpointed():
    def run():
        def backend(graph, _):
            return lambda *inputs: runs.append(None) or graph(*inputs)

        task, runs = Watched(Tower), []
        task.on_train_epoch_start = lambda: in_place_blocks(task, backend=backend)
        fit(task, stage_3(activation_checkpointing=True), max_steps=2)
        assert len(runs) == 2 * 2 * len(task.model.blocks)
        assert_close(results(task), results(fit(Watched(Tower), oracle(), max_steps=2)))

    on_live_ranks(2, run)


def test_compiling_something_else_changes_nothing():
    def compile(task, **options):
        other = torch.compile(nn.Linear(3, 3), **options)
        task.on_train_batch_start = lambda *_: other(torch.ones(3)).sum().backward()
        return task

    on_live_ranks(2, lambda: check(compile))


def test_model_that_has_run_compiled_before_a_fit_and_runs_after_it():
    def run():
        task = in_place_model(Watched(Tower), backend="aot_eager", fullgraph=True)
        batch = task.model.batch(torch.Generator().manual_seed(0))
        task.model(*batch)
        fit(task, stage_3(), max_steps=2)
        assert (task.graphs, task.ordinary) == ([2, 2], set())
        assert_close(task.model(*batch), task.model.forward(*batch))
        assert graphs_compiled() == task.before + 2

    on_live_ranks(2, run)


def test_graph_from_before_the_fit_never_gets_a_sharded_weight():
    class Probes(Watched):
        def on_train_batch_start(self, *_):
            with torch.no_grad():
                with gathered(self):
                    expected = self.model(*batch)
                assert graphs_compiled() == self.before + 1
                assert_close(self.model(*batch), expected)
            assert graphs_compiled() == self.before + 2

    def run():
        task = in_place_model(Probes(Tower), backend="eager")
        with torch.no_grad():
            task.model(*batch)
        assert not fit(task, stage_3(fuse=False), max_steps=1).ordinary

    batch = (torch.arange(21).view(3, 7),)
    on_live_ranks(2, run)


@pytest.mark.parametrize(("compile", "kind"), [(wrapped_blocks, "sharded"), slow(wrapped_model, "single")])
def test_resumed_fit_repeats_an_unbroken_one_and_saving_compiles_nothing(compile, kind, tmp_path):
    def train(*checkpoint, **options):
        task = compile(Watched(Tower), backend="aot_eager", fullgraph=True)
        return fit(task, stage_3(checkpoint=kind), *checkpoint, precision=BF16, max_steps=4, **options)

    def run():
        unbroken, resumed = train(callbacks=[SaveAt(tmp_path / "saved.ckpt", 2)]), train(tmp_path / "saved.ckpt")
        assert_close(resumed.state_dict(), unbroken.state_dict(), 0)
        assert (unbroken.graphs + resumed.graphs, unbroken.ordinary | resumed.ordinary) == ([1] * 6, set())

    on_live_ranks(2, run)


@pytest.mark.parametrize(
    ("first", "graphs"), [(stage_3, 1), slow(stage_2, 2), slow(partial(stage_3, param_dtype="bf16"), 2)]
)
def test_second_fit_reuses_only_graphs_that_suit_it(first, graphs):
    class Wide(Tower):
        """A 16-bit embedding's output is in 16 bits in eager code, and in fp32 in a graph."""

        def hidden(self, hidden):
            return super().hidden(hidden.float())

    def train(task):
        for strategy in first, stage_3:
            task.most_gathered = 0
            fit(task, strategy(fuse=False), precision=BF16, max_steps=2)
        return task

    def run():
        eager, compiled = train(Watched(Wide)), train(in_place_model(Watched(Wide), backend="aot_eager"))
        assert_close(results(compiled), results(eager))
        assert (compiled.graphs, compiled.ordinary) == ([1, 1, graphs, graphs], set())
        assert compiled.most_gathered <= eager.most_gathered

    on_live_ranks(2, run)


def test_compiling_again_between_micro_batches_leaves_gradients_alone():
    class Grows(Watched):
        def training_step(self, _, index):
            return self.model(torch.arange(rank(), rank() + 8 + 2 * index).view(2, -1))

    def run():
        options = {"accumulate_grad_batches": 2}
        assert compare(in_place_blocks, precision=FP32, task=Grows, trainer=options)[0].graphs == [1, 2, 2, 2, 2, 2]

    on_live_ranks(2, run)


@pytest.mark.parametrize(("param_dtype", "kept"), [("auto", False), ("fp32", True)])
def test_cuda_graphs_are_kept_only_for_ordinary_weights(param_dtype, kept):
    def run():
        def compile_fx(graph, _, config_patches, **__):
            asked.add((config_patches["triton.cudagraphs"], config_patches["max_autotune"]))
            return graph

        asked, task = set(), in_place_blocks(Watched(Tower), mode="max-autotune")
        with patch("torch._inductor.compile_fx.compile_fx", compile_fx):
            fit(task, stage_2(param_dtype=param_dtype), precision=BF16, max_steps=1)
            assert asked == {(kept, True)}
            task.model.blocks[0](torch.ones(12))
            assert (True, True) in asked

    on_ranks(1, run)


def test_compiled_autograd_is_refused():
    class Traced(Task):
        def backward(self, loss):
            with compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()

    def run():
        with pytest.raises(RuntimeError, match=r"Compiled autograd would trace .* Turn it off"):
            fit(Traced(Tower), stage_3(), max_steps=1)

    on_ranks(2, run)


def test_fit_runs_eagerly_on_a_torch_that_lacks_one_of_dynamos_names():
    def run():
        _compat.missing_from_dynamo.cache_clear()
        with (
            patch.dict(_compat.MEMBERS, {"_dynamo.output_graph.OutputGraph": "renamed"}),
            patch("speed_strategy.zero.compiling.dynamo.notice") as notice,
        ):
            compiled, _ = compare(in_place_blocks)
        assert (compiled.graphs, compiled.ordinary) == ([0, 0, 0], set())
        assert "OutputGraph.renamed" in notice.call_args.args[0]
        compiled.model.blocks[0](torch.ones(12))
        assert graphs_compiled() == compiled.before + 1

    on_ranks(1, run)


def test_fused_head_and_loss_run_beside_compiled_blocks():
    class Many(Tower):
        def batch(self, generator):
            return (torch.randint(47, (3, 20), generator=generator),)

    def run():
        task = in_place_blocks(Watched(Many), backend="aot_eager", fullgraph=True)
        with patch.object(ops, "linear_cross_entropy", wraps=ops.linear_cross_entropy) as fused:
            fit(task, stage_3(), max_steps=3)
        assert (fused.call_count, task.graphs, task.ordinary) == (3, [1, 1, 1], set())
        assert_close(results(task), results(fit(Watched(Many), oracle(), max_steps=3)))

    on_live_ranks(2, run)


@pytest.mark.slow
@pytest.mark.parametrize(("compile", "precision"), [(in_place_blocks, BF16), (wrapped_model, FP32)])
def test_inductor_matches_ddp_from_one_cache(compile, precision, tmp_path):
    def train(strategy):
        model, steps = (Tower, 3) if precision == FP32 else (without_ties(Tower), 1)
        take_cache_counts()
        return fit(compile(Watched(model), fullgraph=True), strategy, precision=precision, max_steps=steps)

    def run():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
        expected = results(train(oracle()))
        for _ in range(2):
            task = train(stage_3(fuse=False))
            assert_close(results(task), expected)
            assert (set(task.graphs), task.ordinary) == ({1}, set())
            assert task.most_gathered <= 3
        hits, misses = take_cache_counts()
        assert hits > misses == 0
        assert_close(results(train(oracle())), expected)

    on_ranks(2, run, 600)
