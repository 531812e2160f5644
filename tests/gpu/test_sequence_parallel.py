"""`sequence_parallel` on GPUs, where its exchanges share one order with the engine's collectives."""

import time

import pytest
import torch
from gpu.simulator import probes
from support.cases import slow
from support.fitting import assert_close, speed
from support.gpus import accelerator, needs_simulator, on_gpus
from support.ranks import rank
from support.splitting import STAGES, Causal, assert_matches_one_device, family, fit_in_order

from speed_strategy.zero.comm import schedule, sequence_group

pytestmark = pytest.mark.gpu


class Uneven(Causal):
    """By step 3 the ranks have agreed on all of a pass's collectives ahead."""

    def on_train_start(self):
        def be_late(*_):
            if self.global_step in (0, 3):
                time.sleep(0.3 * (rank() == 0))
                probes.load_kernel()

        attention = self.model.model.layers[1].self_attn
        attention.register_forward_pre_hook(be_late)
        attention.o_proj.register_full_backward_hook(be_late)

    def training_step(self, batch):
        if rank() == 1 and self.global_step == 4:
            with torch.no_grad():
                assert self.model(batch["input_ids"][:1, :9]).logits.isfinite().all()
        return super().training_step(batch)


@needs_simulator
@pytest.mark.parametrize(("layout", "stage"), [("nccl", 3), slow("nccl", 2), slow("four", 3), slow("four", 2)])
def test_ranks_that_are_late_or_alone_do_not_deadlock(layout, stage):
    def train():
        schedule._PATIENCE = schedule._PATIENCE_TO_REDUCE = sequence_group._LONG = 0.1
        with probes.lazy_loading(True):
            trainer = {"accelerator": accelerator(), "max_steps": 5}
            assert_matches_one_device(2, task=Uneven, trainer=trainer, **STAGES[stage])

    on_gpus(layout, train)


@pytest.mark.parametrize(("layout", "size"), [slow("nccl", 2), slow("gloo", 2), slow("four", 4)])
def test_recomputed_blocks_match_one_device(layout, size):
    def train():
        trainer = {"accelerator": accelerator()}
        assert_matches_one_device(size, trainer=trainer, activation_checkpointing=True, **STAGES[3])

    on_gpus(layout, train)


@pytest.mark.slow
def test_recomputing_repeats_the_dropout_under_mixed_precision():
    make_model = family("llama", attention_dropout=0.3)

    def train(**options):
        # Fused layers round otherwise in a block that is recomputed.
        strategy = speed(sequence_parallel=2, fuse=False, **STAGES[3], **options)
        task = fit_in_order(
            Causal(make_model), strategy, accelerator=accelerator(), precision="bf16-mixed", max_steps=2
        )
        return task.state_dict()

    on_gpus("nccl", lambda: assert_close(train(activation_checkpointing=True), train()))
