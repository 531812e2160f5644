import pytest

from speed_strategy.recipe.config.optimizer import SchedulerSection
from speed_strategy.recipe.run.optimizer import lr_fraction


@pytest.mark.parametrize(
    ("name", "decay"), [("constant", [1, 1, 1]), ("linear", [1, 0.8, 0.6]), ("cosine", [1, 0.85, 0.55])]
)
def test_rate_warms_up_and_then_decays(name, decay):
    scheduler = SchedulerSection(name=name, warmup_fraction=0.4, final_lr_fraction=0.4)
    assert [lr_fraction(scheduler, step, 5) for step in range(5)] == pytest.approx([0.5, 1, *decay])


@pytest.mark.parametrize("warmup_fraction", [0, 0.1, 1])
@pytest.mark.parametrize("max_steps", [1, 2, 3, 11])
def test_every_step_of_a_short_run_learns(warmup_fraction, max_steps):
    scheduler = SchedulerSection(warmup_fraction=warmup_fraction, final_lr_fraction=0)
    fractions = [lr_fraction(scheduler, step, max_steps) for step in range(max_steps)]
    assert min(fractions) > 0
    assert max(fractions) == 1
