"""Stage 3, offload and sharding in groups train as DDP does."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.cases import each_once, pairwise, slow, slow_except
from support.fitting import BEYOND_STAGE_2, Task, assert_close, assert_matches_ddp, fit, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks, once
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed, Recurrent
from support.optimizers import unknown
from support.ranks import on_ranks

from speed_strategy.zero.comm import groups
from speed_strategy.zero.offload import pipeline

USUAL = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


@pairwise(mode=BEYOND_STAGE_2, ranks=[2, 3, 1], model=[Irregular, ConvNet, Recurrent, Llama])
def test_every_mode(mode, ranks, model):
    def run():
        expected = once(lambda: outcome(fit(Task(model), oracle(), max_steps=5, **USUAL)), model)
        with patch.object(pipeline, "CHUNK_SIZE", 500):
            assert_close(outcome(fit(Task(model), speed(**BEYOND_STAGE_2[mode]), max_steps=5, **USUAL)), expected)

    on_live_ranks(ranks, run)


@pytest.mark.parametrize("mode", slow_except(BEYOND_STAGE_2, "stage 3"))
def test_twenty_steps(mode):
    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, Irregular), speed(**BEYOND_STAGE_2[mode]), **USUAL))


@pytest.mark.parametrize("name", ["speed_stage_3", "speed_stage_2_offload", "speed_stage_3_offload_nvme"])
def test_names(name):
    on_live_ranks(2, lambda: assert_matches_ddp(partial(Task, partial(Llama, width=160, layers=1)), name, max_steps=2))


def test_host_offload_on_a_cpu_changes_nothing():
    def run():
        offloaded = stage_3(offload_optimizer=True, offload_parameters=True)
        assert_close(*(outcome(fit(Task(), s, max_steps=4, **USUAL)) for s in (offloaded, stage_3())), 0)

    on_live_ranks(2, run)


@pytest.mark.parametrize(("make", "shard_size"), [(stage_3, 2), (speed, 2), (speed, 1)])
def test_sharding_in_groups_on_four_ranks(make, shard_size):
    def train(strategy):
        return outcome(fit(Task(Irregular), strategy, max_steps=4, **USUAL))

    on_live_ranks(4, lambda: assert_close(train(make(shard_size=shard_size)), once(lambda: train(oracle()))))


@each_once(
    mode=BEYOND_STAGE_2,
    optimizer=[partial(torch.optim.RMSprop, lr=1e-3, eps=1e-4), partial(torch.optim.Adamax, eps=1e-4)],
    clipping=[{}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}],
)
def test_optimizers_that_run_their_own_code(mode, optimizer, clipping):
    task = partial(Task, MLP, lambda model: optimizer(model.parameters()))
    on_live_ranks(2, lambda: assert_matches_ddp(task, speed(**BEYOND_STAGE_2[mode]), max_steps=5, **clipping))


@pytest.mark.parametrize("mode", ["stage 3", "stage 2, state in a file"])
def test_unknown_optimizer_is_refused_with_a_way_out(mode):
    def run():
        with pytest.raises(ValueError, match=r"which Unknown doesn't allow.*use stage 2 without offload"):
            fit(Task(MLP, unknown), speed(**BEYOND_STAGE_2[mode]))

    on_ranks(2, run)


@each_once(mode=BEYOND_STAGE_2, precision=["bf16-mixed", "bf16-true"])
def test_sixteen_bits_give_the_result_of_stage_2(mode, precision):
    def train(strategy):
        return outcome(fit(Task(Llama), strategy, precision=precision, max_steps=3, accumulate_grad_batches=2))

    def run():
        expected = once(lambda: train(speed("speed_stage_2")), precision)
        actual = train(speed(**BEYOND_STAGE_2[mode] | {"accumulate_locally": False, "param_dtype": "auto"}))
        assert_close(actual["losses"], expected["losses"], 2e-3)
        assert_close(actual["weights"], expected["weights"], 2e-2 if precision == "bf16-true" else 2e-3)

    on_live_ranks(2, run)


def test_offload_gives_the_same_bits_as_none():
    def run():
        options = {"precision": "bf16-mixed", "max_steps": 3, "accumulate_grad_batches": 2}
        offloaded = speed(**BEYOND_STAGE_2["stage 3, all in a file"])
        with patch.object(pipeline, "CHUNK_SIZE", 300):
            assert_close(*(outcome(fit(Task(Llama), s, **options)) for s in (offloaded, stage_3())), 0)

    on_live_ranks(2, run)


def test_block_called_twice_under_both_kinds_of_checkpointing():
    def run():
        expected = fit(Task(Recomputed), speed(), max_steps=4, **USUAL)
        assert_close(fit(Task(Recomputed), stage_3(), max_steps=4, **USUAL).state_dict(), expected.state_dict())

    on_live_ranks(2, run)


@pytest.mark.parametrize("model", [slow(Llama), Irregular])
def test_gathering_by_collectives_as_on_a_gpu(model):
    class AlsoAlone(Task):
        def on_train_batch_end(self, *_):
            if self.global_rank == 1 and self.global_step == 2:
                with torch.no_grad():
                    self.seen.append(self.loss(0))
            self.trainer.strategy.barrier()

    def run():
        with patch.object(groups, "_POINT_TO_POINT", ()):
            assert_matches_ddp(partial(AlsoAlone, model), stage_3(), max_steps=4, **USUAL)

    on_live_ranks(3, run)
