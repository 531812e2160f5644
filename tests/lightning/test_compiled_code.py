"""What compiled code may do with weights that are sharded or in 16 bits."""

import copy
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.cases import slow
from support.compiling import (
    BF16,
    FP32,
    Block,
    Tower,
    Watched,
    check,
    compare,
    in_place_blocks,
    in_place_model,
    results,
    stage_1,
    stage_2,
    wrapped_blocks,
    wrapped_model,
)
from support.fitting import assert_close, fit, make_trainer, oracle, stage_3
from support.live_ranks import on_live_ranks
from support.models import ConvNet
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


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


class WithTarget(Block):
    def __init__(self):
        super().__init__()
        self.target = nn.Linear(12, 12, bias=False)

    def forward(self, hidden):
        with torch.no_grad():
            target = self.target(hidden)
        return super().forward(hidden) + target


class Targets(Tower):
    """A weight without a gradient isn't decayed, and one with a gradient of zero is."""

    block = WithTarget


class StopsAGradient(Tower):
    def hidden(self, hidden):
        target, first = self.blocks[0](hidden), self.blocks[1](hidden)
        total = self.blocks[3](self.blocks[2](hidden)) * target.detach()
        # This reaches the result only through a write.
        total[0] = first[0]
        return total


class Region(Block):
    @getattr(torch.compiler, "nested_compile_region", lambda function: function)
    def forward(self, hidden):
        return super().forward(hidden)


class Regions(Tower):
    block = Region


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
        slow(Varying, in_place_model, {"dynamic": True, "precision": FP32, "backend": "inductor"}),
        (Checkpointed, in_place_model, {}),
        slow(Checkpointed, in_place_model, {"precision": FP32, "backend": "inductor"}),
        slow(Checkpointed, in_place_model, {"strategy": stage_2}),
        slow(Checkpointed, wrapped_blocks, {}),
        slow(Reentrant, in_place_blocks, {"graphs": 2}),
        slow(SharesABlock, in_place_model, {}),
        (ChangesModes, in_place_model, {}),
        slow(ChangesModes, in_place_model, {"backend": "eager"}),
        (Targets, in_place_blocks, {}),
        slow(Targets, in_place_blocks, {"strategy": stage_2}),
        (StopsAGradient, in_place_model, {"precision": FP32}),
        (Regions, in_place_model, {"precision": FP32}),
        (LoRA, in_place_blocks, {}),
        slow(LoRA, wrapped_model, {"precision": FP32}),
        slow(ConvNet, wrapped_model, {"precision": FP32}),
        slow(Tower, in_place_blocks, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, wrapped_blocks, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, in_place_model, {"strategy": partial(stage_3, activation_checkpointing=True)}),
        slow(Tower, in_place_model, {"strategy": partial(stage_3, keep_gathered=True)}),
        slow(Tower, in_place_model, {"strategy": stage_1}),
        slow(Tower, in_place_model, {"trainer": {"accumulate_grad_batches": 2}}),
        slow(Tower, in_place_blocks, {"trainer": {"accumulate_grad_batches": 2}, "strategy": stage_2}),
    ],
)
def test_kinds_of_code(model, compile, options):
    on_live_ranks(2, lambda: check(compile, model, **options), timeout=300)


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


def assign_data(weight):
    weight.data = weight.data * 0.9


@pytest.mark.parametrize("write", [clamp, assign_data, slow(scale_data), slow(zero_row)])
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


def strided(model):
    return model.blocks[1].down.weight.as_strided((2, 2), (1, 2), 3).sum()


def scaled_gradients(model):
    return sum(param.grad.mul_(0.1).sum() for param in model.blocks[1].parameters() if param.grad is not None)


def clipped(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def mapped(model):
    return torch.vmap(model.hidden)(torch.ones(3, 2, 12)).sum()


def with_autocast_set(model):
    torch.set_autocast_enabled("cpu", True)
    hidden = model.hidden(torch.ones(2, 12))
    torch.set_autocast_enabled("cpu", False)
    return hidden.sum()


@pytest.mark.parametrize("function", [strided, scaled_gradients, slow(clipped), slow(mapped), with_autocast_set])
def test_function_before_the_step_matches_ddp_and_compiles_once(function):
    class Calls(Watched):
        call = staticmethod(function)

        def on_before_optimizer_step(self, _):
            self.seen.append(self.call(self.model).item())
            torch.clear_autocast_cache()

    def compile(task, **options):
        task.call = torch.compile(function, **options)
        return task

    def run():
        compiled, _ = compare(compile, precision=FP32, task=Calls, fullgraph=False)
        assert len(set(compiled.graphs)) == 1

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


def test_graph_with_its_weights_built_in_gets_their_values():
    class Probes(Watched):
        def on_train_batch_end(self, *_):
            torch.compiler.reset()
            with torch.no_grad(), patch("torch._inductor.config.freezing", True):
                self.seen.append(torch.compile(self.model.hidden, backend="aot_eager")(torch.ones(2, 12)))

    def run():
        with patch("speed_strategy.zero.compiling.dynamo.notice") as notice:
            assert_close(*(results(fit(Probes(Tower), strategy, max_steps=2)) for strategy in (stage_3(), oracle())))
        assert "build weights into its graphs" in notice.call_args.args[0]

    on_live_ranks(2, run)


@pytest.mark.parametrize("strict", [True, slow(False)])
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
