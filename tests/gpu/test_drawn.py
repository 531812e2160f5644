"""SPEED_DRAWS=1000 runs more of these than CI does."""

import os

import pytest
from support.drawing import check_draw
from support.gpus import accelerator, on_gpus

pytestmark = pytest.mark.gpu

AT_ONCE = 10


@pytest.mark.parametrize("first", range(0, int(os.environ.get("SPEED_DRAWS", AT_ONCE)), AT_ONCE))
def test_drawn_model_and_settings_match_ddp(first):
    def run():
        for seed in range(first, first + AT_ONCE):
            check_draw(seed, accelerator=accelerator())

    on_gpus(("nccl", "nccl", "one", "nccl", "gloo")[first // AT_ONCE % 5], run)
