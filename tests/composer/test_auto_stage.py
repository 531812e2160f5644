from contextlib import nullcontext

from support.composing import Task, make_trainer, outcome, speed
from support.fitting import assert_close
from support.ranks import on_ranks
from support.squeezing import AUTO, too_large_below_stage_3


def test_each_choice_matches_ddp_for_a_plain_model_and_one_built_in_files():
    def trained(task, algorithms):
        trainer = make_trainer(task, algorithms)
        stages = []
        task.register_forward_pre_hook(lambda *_: stages.append(getattr(trainer.state.callbacks[-1], "engine", None)))
        trainer.fit()
        result = outcome(trainer)
        trainer.close()
        return result, stages[0] and stages[0].config.stage

    def body():
        expected, _ = trained(Task(), [])
        for squeeze, stage in ((nullcontext(), 2), (too_large_below_stage_3(), 3)):
            for in_files in (False, True):
                algorithm = speed(**AUTO)
                with squeeze:
                    result, chosen = trained(algorithm.build(Task) if in_files else Task(), [algorithm])
                assert chosen == stage
                assert_close(result, expected)

    on_ranks(2, body)
