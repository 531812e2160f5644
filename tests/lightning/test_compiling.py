"""torch.compile keeps weights sharded and in 16 bits, compiles once, and gives the results that eager code does."""

import copy
import pickle
from functools import partial
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.cases import slow
from support.compiling import (
    Block,
    Tower,
    Watched,
    graphs_compiled,
    in_place_blocks,
    in_place_model,
    results,
    wrapped_blocks,
    wrapped_model,
)
from support.fitting import assert_close, fit, make_trainer, oracle, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import ConvNet, Llama
from support.ranks import rank
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from speed_strategy import ops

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
    on_live_ranks(2, lambda: check(compile, strategy=strategy, precision=precision))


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


# Ways to compile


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
def test_inductor_matches_ddp_with_inductor(compile, precision):
    def run():
        model, steps = (Tower, 3) if precision == FP32 else (lambda: Tower().bfloat16().float(), 1)
        tasks = [
            fit(compile(Watched(model), fullgraph=True), strategy, precision=precision, max_steps=steps)
            for strategy in (stage_3(fuse=False), oracle())
        ]
        assert_close(*map(results, tasks))
        assert (set(tasks[0].graphs), tasks[0].ordinary) == ({1}, set())
        assert tasks[0].most_gathered <= 3

    on_live_ranks(2, run, timeout=600)


# What the compiled code does


class BreaksTheGraph(Tower):
    """The break in the loop makes Dynamo leave `hidden` to Python, and compile what that calls."""

    def hidden(self, hidden):
        for block in self.blocks:
            weight = block.up.weight
            torch._dynamo.graph_break()
            hidden = block(hidden) + F.linear(hidden, weight)[..., :12]
        return hidden


class Varying(Tower):
    def batch(self, generator):
        return (torch.randint(47, (3, torch.randint(4, 30, (), generator=generator)), generator=generator),)

    def hidden(self, hidden):
        return super().hidden(hidden.flatten(0, 1)).view(hidden.shape)


class Checkpointed(Tower):
    def hidden(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden


class Reentrant(Tower):
    def hidden(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return hidden


class SharesABlock(Tower):
    def hidden(self, hidden):
        twice = self.blocks[0](self.blocks[0](hidden))
        return self.blocks[0](super().hidden(twice))


class ChangesModes(Tower):
    """Each region spans several blocks."""

    def hidden(self, hidden):
        with torch.no_grad():
            guide = super().hidden(hidden)
        with torch.autocast("cpu", torch.bfloat16):
            return super().hidden(hidden + guide)


class WritesActivations(Tower):
    def hidden(self, hidden):
        total = torch.zeros_like(hidden)
        first = total[..., :6]
        for block in self.blocks:
            hidden = block(hidden).relu_()
            total += hidden
        return hidden + first.mean()


class Adapted(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.first, self.second = nn.Linear(12, 2, bias=False), nn.Linear(2, 12, bias=False)

    def forward(self, hidden):
        return super().forward(hidden) + self.second(self.first(hidden))


class LoRA(Tower):
    block = Adapted


@pytest.mark.parametrize(
    ("model", "compile", "options"),
    [
        (BreaksTheGraph, in_place_model, {"fullgraph": False, "graphs": None}),
        (Varying, in_place_model, {"dynamic": True}),
        slow(Varying, in_place_blocks, {"dynamic": True, "precision": FP32, "graphs": None}),
        (Checkpointed, in_place_model, {}),
        slow(Checkpointed, in_place_model, {"strategy": stage_2}),
        slow(Checkpointed, wrapped_blocks, {}),
        slow(Reentrant, in_place_blocks, {"graphs": 2}),
        slow(SharesABlock, in_place_model, {}),
        (ChangesModes, in_place_model, {}),
        slow(ChangesModes, in_place_model, {"backend": "eager"}),
        (LoRA, in_place_blocks, {}),
        slow(LoRA, wrapped_model, {"precision": FP32}),
        slow(ConvNet, wrapped_model, {"precision": FP32}),
        slow(Tower, in_place_blocks, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, wrapped_blocks, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, in_place_model, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, in_place_model, {"strategy": partial(stage_3, keep_gathered=True)}),
        slow(Tower, in_place_model, {"strategy": partial(speed, "speed_stage_1", min_sharded_size=40)}),
        slow(Tower, in_place_model, {"trainer": {"accumulate_grad_batches": 2}}),
        slow(Tower, in_place_blocks, {"trainer": {"accumulate_grad_batches": 2}, "strategy": stage_2}),
    ],
)
def test_kinds_of_code(model, compile, options):
    on_live_ranks(2, lambda: check(compile, model, **options))


@pytest.mark.parametrize("inference_mode", [True, slow(False)])
def test_validation_stays_sharded(inference_mode):
    class Validates(Watched):
        def val_dataloader(self):
            return DataLoader(range(4))

        def validation_step(self, _, index):
            self.seen.append(self.loss(index).item())
            self.on_before_backward(None)

    def run():
        options = {"val_check_interval": 1, "num_sanity_val_steps": 1, "inference_mode": inference_mode}
        compiled, eager = compare(in_place_model, task=Validates, trainer=options)
        assert (compiled.graphs, compiled.ordinary) == ([2, 2, 2], set())
        for task in compiled, eager:
            task.on_validation_start, task.seen = task.on_train_start, []
            make_trainer(stage_3(fuse=False), precision=BF16, **options).validate(task, verbose=False)
        assert_close(compiled.seen, eager.seen)
        assert (compiled.ordinary, compiled.most_gathered) == (set(), eager.most_gathered)

    on_live_ranks(2, run)


@pytest.mark.parametrize("strategy", [stage_3, slow(stage_2)])
def test_use_in_fp32_gets_the_exact_weight(strategy):
    class Penalised(Tower):
        def loss(self, hidden, tokens):
            weight = self.blocks[1].up.weight
            return super().loss(hidden, tokens) + 1e3 * (weight * 1e3).sin().mean()

    def run():
        with patch("speed_strategy.zero.compiling.dynamo.notice") as notice:
            compiled, eager = compare(in_place_model, Penalised, strategy)
        assert compiled.ordinary == eager.ordinary == {"model.blocks.1.up.weight", "model.blocks.1.down.weight"}
        assert compiled.graphs == [1, 1, 1]
        assert strategy is not stage_3 or "uses model.blocks.1.up.weight" in notice.call_args.args[0]

    on_live_ranks(2, run)


def clamp(weight):
    with torch.no_grad():
        weight.clamp_(-0.1, 0.1)


def scale_data(weight):
    weight.data.mul_(0.9)


def zero_row(weight):
    weight.detach()[0] = 0


@pytest.mark.parametrize("write", [clamp, slow(scale_data), slow(zero_row)])
def test_write_to_a_weight_unshards_only_its_bucket_and_is_reported(write):
    class Writes(Tower):
        def hidden(self, hidden):
            write(self.blocks[1].down.weight)
            return super().hidden(hidden)

    def run():
        with patch("speed_strategy.zero.compiling.dynamo.notice") as notice:
            compiled, _ = compare(in_place_model, Writes, precision=FP32)
        assert {name.split(".")[2] for name in compiled.ordinary} == {"1"}
        assert compiled.graphs == [1, 1, 1]
        assert "model.blocks.1.down.weight" in notice.call_args_list[0].args[0]

    on_live_ranks(2, run)


def test_graph_that_cannot_be_cut_is_reported():
    def run():
        with patch("speed_strategy.zero.compiling.dynamo.notice") as notice:
            compiled, _ = compare(in_place_model, WritesActivations, precision=FP32)
        assert not compiled.ordinary
        assert "can't be cut" in notice.call_args.args[0]

    on_live_ranks(2, run)


@pytest.mark.parametrize("strategy", [stage_2, slow(stage_3)])
def test_whole_models_gradients_arrive_block_by_block(strategy):
    def run():
        def backend(graph, _):
            def run_piece(*inputs):
                outputs = graph(*inputs)
                outputs[0].register_hook(lambda _: arrived.append(sum(p.grad is not None for p in task.parameters())))
                return outputs

            return run_piece

        task, arrived = in_place_model(Watched(Tower), backend=backend), []
        fit(task, strategy(), precision=BF16, max_steps=1)
        return arrived

    assert on_live_ranks(2, run) == [[0, 0, 5, 10, 15, 20]] * 2


@pytest.mark.parametrize("strict", [True, False])
def test_export_and_copies_are_the_plain_model(strict):
    class Exports(Watched):
        def on_train_batch_start(self, batch, index):
            if index == 1:
                block, hidden = self.model.blocks[2], torch.ones(2, 12)
                program = torch.export.export(block, (hidden,), strict=strict)
                assert "speed" not in program.graph_module.code
                copies = copy.deepcopy(block), pickle.loads(pickle.dumps(block))
                assert {type(param) for each in copies for param in each.parameters()} == {nn.Parameter}
                self.seen += [each(hidden).detach() for each in (program.module(), *copies)]

    def run():
        compiled, _ = compare(in_place_model, task=Exports, precision=FP32)
        assert not compiled.ordinary - {name for name in compiled.guarded if ".2." in name}

    on_live_ranks(2, run)
