from functools import partial

import pytest
import torch
from composer.algorithms import GradientClipping, LayerFreezing
from composer.optim import DecoupledSGDW
from support.cases import each_once, slow
from support.composing import (
    CONFIGS,
    MixedPrecisionCPU,
    Task,
    Watch,
    assert_matches_ddp,
    decoupled_adamw,
    fit,
    loader,
    logged,
    outcome,
    speed,
)
from support.fitting import adamw, assert_close
from support.live_ranks import on_live_ranks, once
from support.models import ConvNet, Irregular, Llama
from support.optimizers import unknown
from support.ranks import on_ranks

from speed_strategy.ops.core.stand_ins import is_stand_in
from speed_strategy.zero.plan import Mode

BOTH = ["stage 2", "stage 3"]


@each_once(config=CONFIGS, micro_batch=[3, None])
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_stage_matches_ddp(ranks, config, micro_batch):
    def train(algorithms):
        return outcome(fit(Task(), algorithms, device_train_microbatch_size=micro_batch, max_duration="7ba"))

    on_live_ranks(ranks, lambda: assert_close(train([speed(config)]), once(lambda: train([]), micro_batch)))


@each_once(model=[ConvNet, Llama], config=BOTH)
def test_models_match_ddp_in_training_and_evaluation(model, config):
    def options():
        return {"eval_dataloader": loader(Task(model).dataset(), 48), "eval_interval": "4ba"}

    on_live_ranks(
        2, lambda: assert_matches_ddp(config, partial(Task, model), options=options, device_train_microbatch_size=4)
    )


def test_parameters_that_only_some_ranks_use_match_ddp():
    def others():
        # This asks DDP to look for unused parameters, and freezes nothing.
        return [LayerFreezing(freeze_level=0.0)]

    on_live_ranks(2, lambda: assert_matches_ddp(BOTH, partial(Task, Irregular), others))


@pytest.mark.parametrize(
    ("sync", "configs"),
    [("multi_auto_sync", [*BOTH, "stage 2, reducing"]), ("forced_sync", ["stage 2", "stage 3, kept"])],
)
def test_ddp_sync_strategies_give_their_result(sync, configs):
    options = {"ddp_sync_strategy": sync, "device_train_microbatch_size": 4, "max_duration": "4ba"}
    on_live_ranks(2, lambda: assert_matches_ddp(configs, **options))


def test_forced_sync_is_refused_where_micro_batches_are_reduced():
    def run():
        with pytest.raises(RuntimeError, match="pass accumulate_locally=True"):
            fit(Task(), [speed("stage 3")], ddp_sync_strategy="forced_sync", device_train_microbatch_size=4)

    on_ranks(2, run)


def test_only_the_last_micro_batch_is_reduced():
    def run():
        watch = Watch(
            "after_backward", lambda state: state.runtime.engine.partition.buckets[0].gradients.items[0].reduced
        )
        fit(Task(), [speed()], callbacks=[watch], device_train_microbatch_size=3, max_duration="2ba")
        return watch.seen

    assert on_live_ranks(2, run) == [[False, False, True] * 2] * 2


@pytest.mark.parametrize(
    ("optimizer", "mode"),
    [
        (decoupled_adamw, Mode.FUSED),
        (adamw, Mode.FUSED),
        (partial(decoupled_adamw, amsgrad=True), Mode.ELEMENTWISE),
        (lambda model: DecoupledSGDW(model.parameters(), 0.01, momentum=0.9, weight_decay=9e-4), Mode.ELEMENTWISE),
        slow(lambda model: DecoupledSGDW(model.parameters(), 0.01), Mode.ELEMENTWISE),
        (unknown, Mode.REPLICATED),
    ],
)
def test_optimizers_match_ddp_and_take_the_expected_path(optimizer, mode):
    def run():
        configs = ["stage 2"] if mode is Mode.REPLICATED else ["stage 2", "stage 3, all in a file"]
        assert_matches_ddp(configs, optimizer=optimizer, max_duration="5ba")
        watch = Watch("batch_end", lambda state: [*state.runtime.engine.partition.plan.modes.values()])
        fit(Task(), [speed()], optimizer=optimizer, callbacks=[watch], max_duration="1ba")
        assert watch.seen == [[mode]]

    on_live_ranks(2, run)


def test_decoupled_decay_goes_on_at_a_learning_rate_of_zero():
    def frozen(model):
        return type(decoupled_adamw(model))(model.parameters(), lr=0.0, weight_decay=0.1)

    def run():
        trainer = fit(Task(), [speed()], optimizer=frozen, max_duration="2ba")
        assert_close(trainer.state.model.net.head.weight, Task().net.head.weight * 0.9**2)

    on_live_ranks(1, run)


def test_a_torch_scheduler_matches_ddp():
    def run():
        def train(algorithms):
            optimizer = adamw(task := Task())
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=12)
            options = {"schedulers": scheduler, "step_schedulers_every_batch": True}
            return fit(task, algorithms, optimizer=lambda _: optimizer, **options).state.model.state_dict()

        assert_close(train([speed("stage 3")]), train([]))

    on_live_ranks(2, run)


@pytest.mark.parametrize(("kind", "threshold"), [("norm", 0.2), ("value", 0.02), ("adaptive", 0.02)])
def test_gradient_clipping_matches_ddp(kind, threshold):
    def others():
        return [GradientClipping(kind, threshold)]

    def run():
        assert_matches_ddp(
            ["stage 1", *BOTH, "stage 3"], others=others, device_train_microbatch_size=4, max_duration="3ba"
        )
        watch = Watch("after_train_batch", lambda s: is_stand_in(s.model.module.net.head.weight.grad))
        if kind != "adaptive":
            fit(Task(), [speed(), *others()], callbacks=[watch], max_duration="2ba")
            assert watch.seen == [True, True], "no rank fetched a full gradient"

    on_live_ranks(2, run)


def test_clipping_counts_gradients_that_the_optimizer_leaves_alone():
    def others():
        return [GradientClipping("norm", 0.2)]

    on_live_ranks(2, lambda: assert_matches_ddp(BOTH, others=others, optimizer=lambda task: adamw(task.net.blocks)))


@each_once(shape=["tuple", "dict", "total"], config=BOTH)
def test_several_losses_match_ddp(shape, config):
    class Several(Task):
        def loss(self, outputs, batch):
            penalty = self.net.head.weight.square().sum()
            if shape == "tuple":
                return outputs, penalty
            return (
                {"total": outputs + penalty, "penalty": penalty} if shape == "total" else {"fit": outputs, "p": penalty}
            )

    on_live_ranks(2, lambda: assert_matches_ddp(config, Several, device_train_microbatch_size=4))


def test_a_callback_s_own_backward_pass_is_reduced():
    def again(state):
        (state.model([column * 0.5 for column in state.batch]) * 0.3).backward()

    def options():
        return {"callbacks": [Watch("after_backward", again)], "device_train_microbatch_size": 4}

    on_live_ranks(
        2, lambda: assert_matches_ddp(["stage 2", "stage 2, reducing", "stage 3"], options=options, max_duration="4ba")
    )


@pytest.mark.parametrize("ranks", [slow(1), 2])
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_mixed_precision_follows_ddp_with_weights_held_in_16_bits(ranks, precision):
    def train(algorithms, **options):
        # The first steps overflow at this scale.
        device = MixedPrecisionCPU(initial_scale=2.0**20)
        watch = Watch("batch_end", lambda state: (state.scaler.get_scale(), type(task.net.head.weight).__name__))
        clip = GradientClipping("norm", 0.5)
        trainer = fit(
            task := Task(), [clip, *algorithms], device=device, precision=precision, callbacks=[watch], **options
        )
        scales, kinds = zip(*watch.seen, strict=True)
        return task.state_dict(), logged(trainer, "loss"), scales, set(kinds)

    def run():
        weights, losses, scales, _ = train([], device_train_microbatch_size=4)
        assert precision == "amp_bf16" or scales[1] < 2.0**20
        for config in BOTH:
            ours = train([speed(config, min_sharded_size=30)], device_train_microbatch_size=4)
            # A weight that rounds the other way moves by one unit of 16 bits.
            assert_close(ours[:2], (weights, losses), 4e-3 if precision == "amp_bf16" else 5e-4)
            assert ours[2] == scales
            assert ours[3] == {"ShardedParameter" if config == "stage 3" and ranks > 1 else "SplitParameter"}

    on_live_ranks(ranks, run)


def test_loss_scaling_with_a_replicated_optimizer_matches_ddp():
    def run():
        device = MixedPrecisionCPU(initial_scale=2.0**20)
        options = {"optimizer": unknown, "precision": "amp_fp16"}
        assert_matches_ddp("stage 2", device=device, **options)

    on_live_ranks(2, run)
