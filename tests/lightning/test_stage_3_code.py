"""Ordinary model code keeps working when its weights are sharded, and they stay sharded."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.model_summary import ModelSummary
from support import torchscript
from support.cases import slow
from support.families import VOCABULARY, build
from support.fitting import Task, assert_close, assert_matches_ddp, fit, make_trainer, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet, Llama
from support.ranks import on_ranks
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from speed_strategy import SpeedStrategy, gathered
from speed_strategy.zero.params.sharded_parameter import ShardedParameter


def unsharded(module):
    """The names of the large weights that aren't sharded just now."""
    return [n for n, p in module.named_parameters() if p.numel() >= 40 and type(p) is not ShardedParameter]


def at_stage_3(task):
    return isinstance(task.trainer.strategy, SpeedStrategy) and task.trainer.strategy.config.stage == 3


class StaysSharded(Task):
    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def on_before_optimizer_step(self, optimizer):
        if at_stage_3(self):
            assert unsharded(self) == []


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight

    @staticmethod
    def backward(ctx, grad):
        inputs, weight = ctx.saved_tensors
        return grad @ weight.T, inputs.T @ grad


class ReadsItsChildren(MLP):
    def hidden(self, hidden):
        first, second, third = (block.weight for block in self.blocks)
        hidden = (hidden @ third.T).tanh() + F.linear(hidden, first[:11]).sum(1, keepdim=True)
        return Product.apply(torch.einsum("bi,oi->bo", hidden, first), second)


class TiedAcrossUnits(MLP):
    def __init__(self):
        super().__init__()
        self.blocks[2].weight = self.blocks[0].weight


class Attention(MLP):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(33, 3, 20, dropout=0.1)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def hidden(self, hidden):
        return self.encoder(hidden)


class Family(nn.Module):
    def __init__(self, family="llama", reentrant=None, lora=False, **options):
        super().__init__()
        self.inner = build(family, **options)
        if reentrant is not None:
            self.inner.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if lora:
            import peft

            self.inner = peft.get_peft_model(self.inner, peft.LoraConfig(target_modules="all-linear", r=2))

    def batch(self, generator):
        return (torch.randint(3, VOCABULARY, (3, 16), generator=generator),)

    def forward(self, tokens):
        return self.inner(tokens, labels=tokens).loss


MODELS = {
    "parent reads": ReadsItsChildren,
    "tied": TiedAcrossUnits,
    "torch's attention": Attention,
    "fused loss": partial(Family, "gpt2"),
    "experts": partial(Family, "mixtral", num_local_experts=3, intermediate_size=48),
    "lora, checkpointed": partial(Family, reentrant=False, lora=True),
}


@pytest.mark.parametrize("model", MODELS)
def test_model_matches_ddp_and_stays_sharded(model):
    on_live_ranks(2, lambda: assert_matches_ddp(partial(StaysSharded, MODELS[model]), stage_3(), max_steps=3))


def test_frozen_weights_under_autocast_and_reentrant_checkpointing():
    def run():
        task = partial(StaysSharded, partial(Family, reentrant=True, lora=True))
        runs = [fit(task(), strategy, max_steps=3, precision="bf16-mixed") for strategy in (stage_3(), speed())]
        assert_close(runs[0].state_dict(), runs[1].state_dict(), 1e-3)

    on_live_ranks(2, run)


def test_any_op_on_a_view_of_a_weight_leaves_it_sharded():
    class Views(MLP):
        def hidden(self, hidden):
            first, second, third = (block.weight for block in self.blocks)
            hidden = F.linear(hidden, weight=torch.cat(first.chunk(3)[::-1])) @ F.normalize(second.T, dim=0)
            keys = third.expand(1, -1, -1)
            attended = F.scaled_dot_product_attention(hidden[None], keys, keys**2)[0]
            return attended.clone().add_(first[:8]) @ second.t().softmax(0).square()

    class Checks(Task):
        def on_before_backward(self, loss):
            assert not at_stage_3(self) or unsharded(self) == []

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Checks, Views), stage_3(), max_steps=3))


def test_ops_that_save_an_unsharded_weight():
    class Penalised(MLP):
        def __init__(self):
            super().__init__()
            parametrizations.weight_norm(self.blocks[2])
            self.blocks[1] = torchscript.script(self.blocks[1])

        def forward(self, *batch):
            penalty = self.first.weight.abs().sum() + F.normalize(self.blocks[0].weight).square().sum(0).std()
            return super().forward(*batch) + 0.1 * penalty

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, Penalised), stage_3(), max_steps=3))


def test_custom_function_that_saves_a_weight_under_checkpointing():
    class Checkpointed(ReadsItsChildren):
        def hidden(self, hidden):
            return checkpoint(super().hidden, hidden, use_reentrant=False)

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, Checkpointed), stage_3(), max_steps=3))


class Evaluates(Task):
    def validation_step(self, index):
        self.seen.append(self.loss(int(index)).item())

    test_step = predict_step = validation_step


def test_evaluation_during_and_after_the_fit_with_unequal_batch_counts():
    def run():
        def everything(strategy):
            task = Evaluates(Llama)
            trainer = make_trainer(strategy, max_steps=4, val_check_interval=2, use_distributed_sampler=False)
            batches = DataLoader(range(2 + 2 * trainer.global_rank * (strategy != oracle())))
            trainer.fit(task, val_dataloaders=DataLoader(range(2)))
            for call in (trainer.validate, trainer.test, trainer.predict):
                before = len(task.seen)
                call(task, batches)
                del task.seen[before + 2 :]
            return outcome(task)

        assert_close(everything(stage_3()), everything(oracle()))

    on_live_ranks(2, run)


def test_summary_and_shapes_are_true():
    class Summarised(Task):
        def on_train_start(self):
            summary = ModelSummary(self, max_depth=-1)
            self.seen = [summary.param_nums, summary.model_size, [p.shape for p in self.parameters()]]
            assert not at_stage_3(self) or unsharded(self) == []

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Summarised, Llama), stage_3(), max_steps=1))


def test_gathered_reads_writes_and_generates_with_uneven_lengths():
    class Uses(Task):
        def on_train_batch_end(self, *_):
            model, sharded = self.model.inner, at_stage_3(self)
            prompt = {"inputs": torch.tensor([[5, 6]]), "max_new_tokens": 2 + 3 * self.global_rank, "do_sample": False}
            self.seen.append(model.generate(**prompt))
            with gathered(model):
                assert len(unsharded(model)) == 16
                self.seen.append(model.generate(**prompt))
                self.seen.append(torch.tensor(model.lm_head.weight.tolist()))
            assert not sharded or unsharded(model) == []
            with gathered(model.lm_head), torch.no_grad():
                model.lm_head.weight.mul_(0.5)

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Uses, Family), stage_3(), max_steps=3))


def test_reading_every_weight_keeps_few_of_them_unsharded():
    class Reads(Task):
        def on_train_batch_end(self, *_):
            for param in self.parameters():
                detached = param.detach()
                self.seen.append(detached.norm())
                assert not at_stage_3(self) or len(unsharded(self)) <= 2 * 7

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Reads, partial(Llama, layers=4)), stage_3(), max_steps=2))


@pytest.mark.parametrize("write", [lambda w: w[0].zero_(), lambda w: w.view(-1).data[:9].zero_()])
def test_write_through_a_view_in_the_forward_pass_counts(write):
    class Writes(MLP):
        def __init__(self):
            super().__init__()
            self.first.requires_grad_(False)

        def hidden(self, hidden):
            write(self.first.weight)
            return super().hidden(hidden)

    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, Writes), stage_3(), max_steps=3))


def test_changing_a_saved_activation_is_still_an_error():
    class Spoils(MLP):
        def hidden(self, hidden):
            return hidden.exp().add_(1)

    def run():
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fit(Task(Spoils), stage_3())

    on_ranks(2, run)


def test_unfreezing_in_the_middle_of_a_fit():
    class Unfreezes(Task):
        def on_train_batch_start(self, batch, index):
            self.model.first.requires_grad_(index >= 3)

        def setup(self, stage):
            self.model.first.requires_grad_(False)

    on_live_ranks(2, lambda: assert_close(*(outcome(fit(Unfreezes(), s, max_steps=6)) for s in (stage_3(), speed()))))


@pytest.mark.parametrize(
    "offload", [slow({}), {"offload_optimizer": True, "offload_parameters": True, "nvme_path": "."}]
)
def test_checkpoints_are_ddps_and_resume_bit_for_bit(offload, tmp_path):
    class Saves(Task):
        def on_train_batch_start(self, batch, index):
            if self.global_step == 2:
                self.trainer.save_checkpoint(tmp_path / f"{'speed' if at_stage_3(self) else 'ddp'}.ckpt")

    def run():
        fit(Saves(Llama), "ddp", max_steps=3)
        straight = fit(Saves(Llama), stage_3(**offload), max_steps=5)
        ours, ddps = (torch.load(path) for path in sorted(tmp_path.iterdir(), reverse=True))
        assert_close(ours["state_dict"], ddps["state_dict"])
        assert_close(ours["optimizer_states"][0]["state"], ddps["optimizer_states"][0]["state"])
        resumed = fit(Task(Llama), stage_3(**offload), tmp_path / "speed.ckpt", max_steps=5)
        assert_close(resumed.state_dict(), straight.state_dict(), 0)

    on_live_ranks(2, run)


class CountsCalls(StaysSharded):
    def on_train_start(self):
        super().on_train_start()
        self.calls = []
        for index, layer in enumerate(self.model.inner.model.layers):
            layer.register_forward_pre_hook(lambda *_, index=index: self.calls.append(index))


@pytest.mark.parametrize(
    ("choice", "repeated"), [(True, [3, 2, 1, 0]), (2, [2, 0]), (["LlamaDecoderLayer"], [3, 2, 1, 0])]
)
def test_activation_checkpointing_with_dropout_and_a_cache(choice, repeated):
    def run():
        model = partial(Family, num_hidden_layers=4, attention_dropout=0.2, use_cache=True)
        actual = fit(CountsCalls(model), stage_3(activation_checkpointing=choice), max_steps=2)
        assert_close(outcome(actual), outcome(fit(StaysSharded(model), oracle(), max_steps=2)))
        assert actual.calls == [0, 1, 2, 3, *repeated] * 2
        assert not any("_compiled_call_impl" in vars(module) for module in actual.modules())

    on_live_ranks(2, run)


def test_activation_checkpointing_repeats_with_the_attributes_of_the_first_run():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return (super().forward(inputs) * (1 + self.calls % 2)).sin()

    class Twice(MLP):
        def __init__(self):
            super().__init__()
            self.blocks[1] = Counting(33, 33)

        def forward(self, *batch):
            return super().forward(*batch) + super().forward(*batch).square()

    assert_matches_ddp(partial(Task, Twice), speed(activation_checkpointing=True), max_steps=3)


def test_activation_checkpointing_updates_running_statistics_once():
    assert_matches_ddp(partial(Task, ConvNet), speed(activation_checkpointing="model.layers"), max_steps=3)


@pytest.mark.parametrize("option", ["units", "activation_checkpointing"])
def test_misspelt_class_is_an_error_with_the_nearest(option):
    with pytest.raises(ValueError, match=f"In {option}: Unknown module or class 'Lineer'. Did you mean 'Linear'"):
        fit(Task(), speed(**{option: "Lineer"}))
