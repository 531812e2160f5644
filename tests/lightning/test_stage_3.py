"""Stage 3, offload and sharding in groups train as DDP does."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.fitting import BEYOND_STAGE_2, Task, assert_close, assert_matches_ddp, fit, oracle, outcome, speed, stage_3
from support.models import MLP, ConvNet, Irregular, Llama, Recomputed, Recurrent
from support.optimizers import unknown
from support.ranks import on_ranks

from speed_strategy.zero.comm import groups
from speed_strategy.zero.offload import pipeline

USUAL = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


def assert_all_match(make_task, strategies, **options):
    expected = outcome(fit(make_task(), oracle(), **options))
    for name, strategy in strategies.items():
        try:
            assert_close(outcome(fit(make_task(), speed(**strategy), **options)), expected)
        except Exception as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize(("model", "ranks"), [(Llama, 2), (Irregular, 1), (Irregular, 3), (ConvNet, 3), (Recurrent, 2)])
def test_twenty_steps_in_every_mode(model, ranks):
    def run():
        with patch.object(pipeline, "CHUNK_SIZE", 500):
            assert_all_match(partial(Task, model), BEYOND_STAGE_2, **USUAL)

    on_ranks(ranks, run)


@pytest.mark.parametrize("name", ["speed_stage_3", "speed_stage_2_offload", "speed_stage_3_offload_nvme"])
@pytest.mark.thorough
def test_names(name):
    on_ranks(2, lambda: assert_matches_ddp(partial(Task, partial(Llama, width=160, layers=1)), name, max_steps=2))


@pytest.mark.thorough
def test_host_offload_on_a_cpu_changes_nothing():
    def run():
        offloaded = stage_3(offload_optimizer=True, offload_parameters=True)
        assert_close(*(outcome(fit(Task(), s, max_steps=4, **USUAL)) for s in (offloaded, stage_3())), 0)

    on_ranks(2, run)


def test_sharding_in_groups_of_two_on_four_ranks():
    modes = {"3": BEYOND_STAGE_2["stage 3"] | {"shard_size": 2}, "2": {"shard_size": 2}, "none": {"shard_size": 1}}
    on_ranks(4, lambda: assert_all_match(partial(Task, Irregular), modes, max_steps=8, **USUAL))


@pytest.mark.parametrize("clipping", [{}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}])
@pytest.mark.parametrize(
    "optimizer", [partial(torch.optim.RMSprop, lr=1e-3, eps=1e-4), partial(torch.optim.Adamax, eps=1e-4)]
)
@pytest.mark.thorough
def test_optimizers_that_run_their_own_code(optimizer, clipping):
    task = partial(Task, MLP, lambda model: optimizer(model.parameters()))
    on_ranks(2, lambda: assert_all_match(task, BEYOND_STAGE_2, max_steps=5, **clipping))


@pytest.mark.parametrize("mode", ["stage 3", "stage 2, state in a file"])
def test_unknown_optimizer_is_refused_with_a_way_out(mode):
    def run():
        with pytest.raises(ValueError, match=r"which Unknown doesn't allow.*use stage 2 without offload"):
            fit(Task(MLP, unknown), speed(**BEYOND_STAGE_2[mode]))

    on_ranks(2, run)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.thorough
def test_sixteen_bits_give_the_result_of_stage_2(precision):
    def run():
        options = {"precision": precision, "max_steps": 5, "accumulate_grad_batches": 2}
        expected = outcome(fit(Task(Llama), speed("speed_stage_2"), **options))
        for mode in BEYOND_STAGE_2.values():
            strategy = speed(**mode | {"accumulate_locally": False, "param_dtype": "auto"})
            actual = outcome(fit(Task(Llama), strategy, **options))
            assert_close(actual["losses"], expected["losses"], 2e-3)
            assert_close(actual["weights"], expected["weights"], 2e-2 if precision == "bf16-true" else 2e-3)

    on_ranks(2, run)


def test_offload_gives_the_same_bits_as_none():
    def run():
        options = {"precision": "bf16-mixed", "max_steps": 5, "accumulate_grad_batches": 2}
        offloaded = speed(**BEYOND_STAGE_2["stage 3, all in a file"])
        with patch.object(pipeline, "CHUNK_SIZE", 300):
            assert_close(*(outcome(fit(Task(Llama), s, **options)) for s in (offloaded, stage_3())), 0)

    on_ranks(2, run)


def test_block_called_twice_under_both_kinds_of_checkpointing():
    def run():
        expected = fit(Task(Recomputed), speed(), **USUAL)
        assert_close(fit(Task(Recomputed), stage_3(), **USUAL).state_dict(), expected.state_dict())

    on_ranks(2, run)


@pytest.mark.parametrize("model", [Llama, Irregular])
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

    on_ranks(3, run)
