from support.fitting import assert_close, oracle
from support.live_ranks import on_live_ranks
from support.long_sequences import LongLlama, offloading_small_tensors
from support.weaving import launched, set_up, speed, state_of, train


def test_tiles_and_offload_match_ddp():
    def script(strategy):
        model, optimizer = set_up(fabric := launched(strategy), LongLlama)
        results = train(fabric, model, optimizer, range(2), micro_batches=2), state_of(model, optimizer)
        return results, fabric

    def run():
        expected, _ = script(oracle())
        options = {"activation_checkpointing": True, "tile_mlps": 16, "offload_activations": True, "nvme_path": "."}
        with offloading_small_tensors() as fetched:
            results, fabric = script(speed("stage 3", **options))
        assert_close(results, expected)
        assert len(fetched) == 2 * 2 * 3
        fabric.strategy.teardown()

    on_live_ranks(2, run)
