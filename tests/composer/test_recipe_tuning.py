"""Fine-tuning recipes give Lightning's result on Composer."""

import re

import pytest
import torch
from support.fitting import assert_close
from support.recipes import PAIRS, with_lines

WARMUP = "sequence_length_warmup.schedule={values: [2, 32], until: [1]}"


@pytest.mark.filterwarnings("ignore:SequenceLengthWarmup cut off")
@pytest.mark.parametrize(
    "overrides",
    [["model.lora.r=2"], ["data.packing=false", "speed.stage=3", "optimizer.name=lamb"], [WARMUP]],
    ids=["packed lora", "unpacked at stage 3", "warm-up"],
)
def test_masked_prompts_train_alike_on_both_backends(speed_run, chat_folder, overrides):
    options = [f"model={{pretrained: '{chat_folder}'}}", with_lines(*PAIRS), "data.sequence_length=32", *overrides]
    perplexities = []
    for backend in ("lightning", "composer"):
        status, output, error = speed_run(*options, "trainer.accumulate_grad_batches=2", f"backend={backend}")
        assert status == 0, error
        perplexities.append(float(re.search(r"Validation perplexity: (\S+)", output)[1]))
    assert perplexities[1] == pytest.approx(perplexities[0], abs=0.011)
    assert_close(*(torch.load(f"runs/tiny-00{n}/last.ckpt", weights_only=True)["state_dict"] for n in (1, 2)))
