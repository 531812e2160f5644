"""SPEED_DRAWS=1000 runs more of these than CI does."""

import os

import pytest
from support.drawing import check_draw
from support.ranks import on_ranks

AT_ONCE = 20


@pytest.mark.parametrize("first", range(0, int(os.environ.get("SPEED_DRAWS", 3 * AT_ONCE)), AT_ONCE))
def test_drawn_model_and_settings_match_ddp(first):
    on_ranks((2, 3, 1, 2, 2)[first // AT_ONCE % 5], lambda: [*map(check_draw, range(first, first + AT_ONCE))], 280)
