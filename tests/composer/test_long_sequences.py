from functools import partial

from support.composing import Task, assert_matches_ddp, speed
from support.live_ranks import on_live_ranks
from support.long_sequences import offloading_small_tensors
from support.models import Llama


def test_tiles_and_offload_match_ddp():
    def run():
        ours = speed(activation_checkpointing=True, tile_mlps=32, offload_activations=True, nvme_path=".")
        with offloading_small_tensors() as fetched:
            assert_matches_ddp([ours], partial(Task, Llama), max_duration="2ba")
        assert fetched

    on_live_ranks(2, run)
