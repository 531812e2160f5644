from unittest.mock import patch

import pytest
from support.cases import slow_except
from support.composing import Task, Watch, fit, outcome, speed
from support.fitting import assert_close
from support.live_ranks import on_live_ranks
from support.optimizers import PAIRS, Orthogonal, adafactor, grouped

from speed_strategy.ops import FusedAdamW8bit
from speed_strategy.zero.params import init
from speed_strategy.zero.plan import Mode

SAVED = "ep0-ba4-rank0.pt"


def trained(trainer):
    return {key: value for key, value in outcome(trainer).items() if key != "logged"}


def modes(state):
    return [*state.runtime.engine.partition.plan.modes.values()]


@pytest.mark.parametrize("name", slow_except(PAIRS, "SGD momentum", "Adagrad", "Lion", "LAMB"))
def test_matches_its_oracle_under_ddp_and_resumes(name, tmp_path):
    def run():
        ours, theirs = map(grouped, PAIRS[name])
        expected, watch = trained(fit(Task(), [], optimizer=theirs)), Watch("batch_end", modes)
        saving = {"save_folder": str(tmp_path), "save_interval": "4ba"}
        assert_close(trained(fit(Task(), [speed()], optimizer=ours, callbacks=[watch], **saving)), expected)
        assert watch.seen[0] == [Mode.FUSED]
        resumed = fit(Task(), [speed("stage 3, all in a file")], optimizer=ours, load_path=str(tmp_path / SAVED))
        assert_close(trained(resumed), expected)

    on_live_ranks(2, run)


@pytest.mark.parametrize("optimizer", [adafactor, grouped(Orthogonal)], ids=["Adafactor", "declared"])
def test_optimizer_that_needs_full_tensors_matches_ddp_resumes_and_trains_on(optimizer, tmp_path):
    def run():
        expected, watch = trained(fit(Task(), [], optimizer=optimizer)), Watch("batch_end", modes)
        saving = {"save_folder": str(tmp_path), "save_interval": "4ba", "callbacks": [watch]}
        assert_close(trained(fit(Task(), [speed(tensorwise_optimizer=True)], optimizer=optimizer, **saving)), expected)
        assert watch.seen[0] == [Mode.TENSORWISE]
        stage_3 = [speed("stage 3", tensorwise_optimizer=True)]
        with patch.object(init, "_SMALL_MODEL", 0):  # The state stays sharded between the fits.
            resumed = fit(Task(), stage_3, optimizer=optimizer, load_path=str(tmp_path / SAVED), max_duration="6ba")
        resumed.fit(duration="4ba")
        assert_close(trained(resumed), expected)

    on_live_ranks(2, run)


def test_8_bit_moments_match_ddp_and_resume(tmp_path):
    def run():
        optimizer, saving = grouped(FusedAdamW8bit), {"save_folder": str(tmp_path), "save_interval": "4ba"}
        expected = trained(fit(Task(), [], optimizer=optimizer))
        assert_close(trained(fit(Task(), [speed()], optimizer=optimizer, **saving)), expected)
        resumed = fit(Task(), [speed("stage 3, all in a file")], optimizer=optimizer, load_path=str(tmp_path / SAVED))
        assert_close(trained(resumed), expected)

    on_live_ranks(2, run)
