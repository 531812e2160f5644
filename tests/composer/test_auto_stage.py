from contextlib import nullcontext

import pytest
from support.composing import Task, make_trainer, outcome, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks, once
from support.squeezing import AUTO, too_large_below_stage_3


@pytest.mark.parametrize(("squeeze", "stage"), [(nullcontext, 2), (too_large_below_stage_3, 3)])
@pytest.mark.parametrize("in_files", [False, True])
def test_each_choice_matches_ddp_for_a_plain_model_and_one_built_in_files(squeeze, stage, in_files):
    def trained(task, algorithms):
        trainer = make_trainer(task, algorithms, max_duration="4ba")
        stages = []
        if algorithms:
            task.register_forward_pre_hook(lambda *_: stages.append(trainer.state.runtime.engine.config.stage))
        trainer.fit()
        result = outcome(trainer)
        trainer.close()
        return result, set(stages)

    def body():
        expected, _ = once(lambda: trained(Task(), []))
        algorithm = speed(**AUTO)
        with squeeze():
            result, chosen = trained(algorithm.build(Task) if in_files else Task(), [algorithm])
        assert chosen == {stage}
        assert_close(result, expected)

    on_live_ranks(2, body)
