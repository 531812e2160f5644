import logging
import os
from unittest.mock import patch

import pytest
import torch.distributed as dist
from support.recipes import chat_folder, pretrained_folder, recipe_file, run, speed_run  # noqa: F401


@pytest.fixture(autouse=True)
def no_rank_left_behind():
    """Composer's `initialize_dist` sets LOCAL_RANK, with which a later test's command would start no other rank."""
    with patch.dict(os.environ):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def notices_come_back():
    """`make_trainer` silences them, and later tests read them."""
    yield
    logging.getLogger("speed_strategy").setLevel(logging.NOTSET)
