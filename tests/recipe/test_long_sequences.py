import pytest
from support.adapting import LORA, train
from support.cases import slow
from support.long_sequences import offloading_small_tensors
from support.quantizing import STEADY, assert_same_adapters, write_bases

from speed_strategy.cli.main import main

pytestmark = pytest.mark.usefixtures("recipe_file")
BOTH = ["speed.tile_mlps=8", "speed.offload_activations=true"]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", ["model.quantization=nf4"]), slow("gpt2", ["model.lora.use_dora=true"])]
)
def test_a_recipe_trains_to_the_same_adapters(family, options):
    write_bases(family)
    with offloading_small_tensors() as fetched:
        train(*STEADY, *options, *BOTH, "speed.nvme_path=.")
    train(*STEADY, *options, "trainer.strategy=ddp")
    assert_same_adapters("lora-001", "lora-002")
    assert fetched


def test_the_estimate_has_rows_for_the_host_and_for_the_disk(capsys):
    write_bases("llama")
    assert main(["estimate", *LORA[1:], *BOTH, "--gpu-memory=1GiB"]) == 0
    rows = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"stage 2, activations on host", "stage 2, activations on disk"} <= {*rows}
