"""Code that goes round __torch_function__, or keeps what it has been given, gets DDP's result.

SPEED_DRAWS=1000 runs more drawn habits than CI does.
"""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import torchscript
from support.cases import draws, each_once
from support.fitting import Task, assert_close, fit, make_trainer, oracle, outcome, speed, stage_3
from support.live_ranks import on_live_ranks
from support.ranks import on_ranks
from support.touching import (
    HABITS,
    Drawn,
    Touches,
    adds_optimizer_state,
    assert_habit_matches_ddp,
    in_each_setting,
    keeps_optimizer_state,
    under_fabric,
)

from speed_strategy.ops.core.stand_ins import is_stand_in


@in_each_setting
@pytest.mark.parametrize("habit", HABITS)
def test_habit_gives_ddps_result(habit, ranks, stage, precision):
    on_live_ranks(ranks, lambda: assert_habit_matches_ddp(habit, precisions=[precision], stages=[stage]))


@each_once(habit=HABITS, stage=[3, 2])
def test_habit_gives_ddps_result_under_fabric(habit, stage):
    on_live_ranks(2, lambda: assert_habit_matches_ddp(habit, under_fabric, ["bf16-mixed"], [stage]))


@pytest.mark.parametrize("seed", draws(40, every=7))
def test_drawn_reads_writes_and_aliases_give_ddps_result(seed):
    def run():
        options = {"accumulate_grad_batches": 1 + seed % 3 // 2, "gradient_clip_val": [None, 0.3][seed % 5 % 2]}
        assert_habit_matches_ddp(Drawn(seed), precisions=[["32-true", "bf16-mixed"][seed % 2]], **options)

    on_live_ranks((2, 2, 3, 1)[seed // 10 % 4], run)


def test_to_torchscript_at_the_end_of_training(tmp_path):
    class Exports(Task):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(self.model.first, *self.model.blocks)

        def forward(self, inputs):
            return self.layers(inputs)

        def on_train_end(self):
            with patch.multiple(torch.jit, create=True, trace=torchscript.trace, save=torchscript.save):
                self.to_torchscript(path := tmp_path / f"{self.global_rank}.pt", "trace", torch.ones(1, 7))
            self.seen.append(dict(torchscript.load(path).state_dict()))

    def run():
        for strategy in speed(), stage_3():
            task = fit(Exports(), strategy, max_steps=2, precision="bf16-mixed")
            assert_close(task.seen, [dict(task.state_dict())], 0)

    on_live_ranks(2, run)


def test_state_that_is_kept_from_before_the_fit_or_across_unfreezing_stays_live():
    class Keeps(Touches):
        def configure_optimizers(self):
            self.model.blocks[0].requires_grad_(False)
            configured = super().configure_optimizers()
            self.mapping = configured["optimizer"].state if self.keeps_mapping else {}
            return configured

        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            self.model.blocks[0].requires_grad_(self.global_step > 1)
            self.run.note(self.mapping.get(self.model.first.bias, {}))

    def run(strategy):
        tasks = [Keeps(keeps_optimizer_state) for _ in range(2)]
        for task, keeps in zip(tasks, (False, True), strict=True):
            task.keeps_mapping, task.stands_for = keeps, range(2)
        return [outcome(fit(task, strategy(), max_steps=4)) for task in tasks]

    (expected,) = on_live_ranks(1, lambda: run(oracle))
    for actual in on_live_ranks(2, lambda: run(stage_3)):
        assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_state_that_user_code_adds_is_saved_and_resumed(kind, tmp_path):
    def run():
        trainer = make_trainer(speed(checkpoint=kind), max_steps=2)
        task = Touches(adds_optimizer_state)
        task.on_train_end = lambda: trainer.save_checkpoint(tmp_path / "added.ckpt")
        trainer.fit(task)
        resumed = fit(Touches(lambda run: None), stage_3(), tmp_path / "added.ckpt", max_steps=3)
        before, after = (each.run.optimizer.state[each.run.weight] for each in (task, resumed))
        assert (after["sum"].tolist(), after["owner"], after["notes"]) == ([1, 1, 0, 0], 0, [0, 1])
        assert torch.equal(after["anchor"], before["anchor"]) and after["step"] == 3

    on_live_ranks(2, run)


def test_kept_state_is_fetched_at_each_step_only_while_a_view_looks_at_it():
    def habit(run):
        if run.at("end", 0):
            run.kept.checkpoint, run.kept.view = run.optimizer.state_dict(), run.state["exp_avg"][3:]
        if run.at("end", 2):
            del run.kept.view
        if run.at("end"):
            run.note(sum(not is_stand_in(entry["exp_avg"]) for entry in run.kept.checkpoint["state"].values()))

    assert on_live_ranks(2, lambda: fit(Touches(habit), speed(), max_steps=4).seen) == [[(11,), (1,), (1,), (0,)]] * 2


def test_weights_that_are_tied_during_the_fit_match_or_are_refused():
    def habit(run):
        if run.at("start", 1):
            run.model.blocks[0].weight.data = run.weight.data

    def run():
        assert_close(*(outcome(fit(Touches(habit), strategy, max_steps=4)) for strategy in (speed(), oracle())))
        with pytest.raises(ValueError, match=r"blocks\.0\.weight and model\.blocks\.1\.weight share memory"):
            fit(Touches(habit), stage_3())

    on_ranks(2, run)


def test_module_that_was_scripted_before_the_fit_saves_the_trained_weights(tmp_path):
    def run():
        for strategy in speed(), stage_3():
            task, path = Touches(lambda run: None), tmp_path / f"{torch.distributed.get_rank()}.pt"
            task.on_train_end = partial(torchscript.save, torchscript.script(task.model), path)
            fit(task, strategy, max_steps=2, precision="bf16-mixed")
            assert_close(dict(torchscript.load(path).state_dict()), dict(task.model.state_dict()), 0)

    on_live_ranks(2, run)


def test_replaced_optimizer_state_is_an_error_to_use():
    def habit(run):
        if run.at("end", 0):
            run.kept.old, run.optimizer.state = run.optimizer.state, {}
        if run.at("end", 1):
            run.kept.old[run.weight]

    with pytest.raises(RuntimeError, match=r"optimizer\.state was replaced"):
        fit(Touches(habit), speed(), max_steps=2)


def reads_a_gradient_in_backward(run):
    if run.at("forward", 0):
        hook = lambda _: run.note(run.model.head.weight.grad)  # noqa: E731
        run.model.first.register_forward_hook(lambda _, __, output: output.register_hook(hook) and None)


def test_gradient_that_is_read_during_backward_is_true_or_an_error():
    def run():
        with pytest.raises(RuntimeError, match=r"head\.weight\.grad was used during backward"):
            fit(Touches(reads_a_gradient_in_backward), speed())

    assert_habit_matches_ddp(reads_a_gradient_in_backward, accumulate_grad_batches=2)
    on_ranks(2, run)
