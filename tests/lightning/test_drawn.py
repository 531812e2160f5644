"""SPEED_DRAWS=1000 runs more of these than CI does."""

import pytest
from support.cases import draws
from support.drawing import check_draw
from support.live_ranks import on_live_ranks


@pytest.mark.parametrize("seed", draws(60, every=4))
def test_drawn_model_and_settings_match_ddp(seed):
    on_live_ranks((2, 3, 1, 2, 2)[seed // 20 % 5], lambda: check_draw(seed))
