"""SPEED_DRAWS=1000 runs more of these than CI does."""

import pytest
from support.cases import draws
from support.drawing import check_draw
from support.gpus import accelerator, on_live_gpus

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", draws(10, every=3))
def test_drawn_model_and_settings_match_ddp(seed):
    layout = ("nccl", "nccl", "one", "nccl", "gloo")[seed // 10 % 5]
    on_live_gpus(layout, lambda: check_draw(seed, accelerator=accelerator()))
