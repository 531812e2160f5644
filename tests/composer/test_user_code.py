"""Stand-ins, aliases and failures under Composer."""

import pytest
import torch
from composer import Callback
from support import touching
from support.cases import draws, each_once
from support.composing import MixedPrecisionCPU, Task, Watch, fit, make_trainer, outcome, speed
from support.failing import die, quickly
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.ranks import on_ranks, outcomes_on_ranks, rank

EVENTS = {
    "batch_start": "start", "before_forward": "forward", "after_loss": "loss", "after_train_batch": "gradients",
    "batch_end": "end",
}  # fmt: skip


class Touches(Callback):
    def __init__(self, run):
        self.run = run

    def run_event(self, event, state, logger):
        if (name := EVENTS.get(event.value)) is not None:
            self.run.loss = state.loss
            self.run.call(name, int(state.timestamp.batch) - (name == "end"), state.optimizers[0])
            state.loss = self.run.loss


def under_composer(habit, stage, precision):
    task = Task(touching.Scriptable)
    run = touching.Run(habit, task.net)
    options = {} if precision == "32-true" else {"precision": "amp_bf16", "device": MixedPrecisionCPU()}
    algorithms = [] if stage is None else [speed(f"stage {stage}")]
    trainer = fit(task, algorithms, callbacks=[Touches(run)], max_duration=f"{touching.STEPS}ba", **options)
    return outcome(trainer) | {"seen": run.seen}


@each_once(habit=touching.HABITS, stage=[2, 3])
def test_habit_gives_ddps_result(habit, stage):
    on_live_ranks(2, lambda: touching.assert_habit_matches_ddp(habit, under_composer, ["bf16-mixed"], [stage]))


@pytest.mark.parametrize("seed", draws(5, every=3))
def test_drawn_reads_writes_and_aliases_give_ddps_result(seed):
    on_live_ranks(2, lambda: touching.assert_habit_matches_ddp(touching.Drawn(seed), under_composer, ["32-true"]))


def failing_trainer(action):
    def act(state):
        if rank() == 1 and state.timestamp.batch == 2:
            action()

    return make_trainer(task := Task(), [speed("stage 3")], callbacks=[Watch("after_loss", act)]), task


def test_weights_are_exact_on_every_rank_after_an_exception_on_one():
    def run():
        expected = fit(Task(), [speed("stage 3")], max_duration="2ba").state.model.module.state_dict()
        trainer, task = failing_trainer(lambda: {}["the user's own"])
        with quickly():
            with pytest.raises([RuntimeError, KeyError][rank()]):
                trainer.fit()
            assert_close(task.state_dict(), expected, 0)
            trainer.close()
        assert_close(task.state_dict(), expected, 0)

    on_ranks(2, run)


def test_weights_that_a_dead_rank_has_taken_along_raise():
    def run():
        trainer, task = failing_trainer(die)
        with pytest.raises(RuntimeError):
            trainer.fit()
        with pytest.raises(RuntimeError):
            torch.tensor(task.net.blocks[0].weight)
        # Composer's close ends with a barrier.
        with pytest.warns(UserWarning, match="weights missing, because a rank has died"), pytest.raises(RuntimeError):
            trainer.close()
        with pytest.raises(RuntimeError, match="has no values"):
            task.state_dict()

    assert outcomes_on_ranks(2, run, 60) == [(True, None), (False, "died with status -9")]
