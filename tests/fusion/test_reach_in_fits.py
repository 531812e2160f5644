"""Capped logits, unusual rotations, T5's gate and gated norms under the strategy."""

from functools import partial

import pytest
import torch
import transformers
from support.cases import slow_except
from support.families import VOCABULARY, build, nodes_under
from support.fitting import Task, assert_matches_ddp, stage_3
from support.gpus import accelerator, on_live_gpus
from support.kept_layers import assert_as_accurate_as_autocast
from support.live_ranks import on_live_ranks
from torch import nn

_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_MAMBA = {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 4}
# Each model, and some of the nodes of its loss.
MODELS = {
    "gemma2": (partial(build, "gemma2", final_logit_softcapping=2.0), {"SpeedLinearCrossEntropy": 1}),
    "cohere": (partial(build, "cohere"), {"SpeedLinearCrossEntropy": 1, "SpeedRotary": 2}),
    "glm": (partial(build, "glm"), {"SpeedRotary": 2}),
    "nemotron": (partial(build, "nemotron"), {"SpeedRotary": 2}),
    "mamba2": (partial(build, "mamba2", **_MAMBA), {"SpeedNorm": 2, "SpeedActivation": 2}),
    "t5": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                vocab_size=VOCABULARY, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **_T5
            )
        ),
        {"SpeedActivation": 2},
    ),
}


class LanguageModel(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.inner = MODELS[name][0]()

    def batch(self, generator):
        return (torch.randint(3, VOCABULARY, (3, 12), generator=generator),)

    def forward(self, tokens):
        loss = self.inner(tokens, labels=tokens, use_cache=False).loss
        self.nodes = [node.name().removesuffix("Backward") for node in nodes_under(loss)]
        return loss


def check_mixed(name, **options):
    nodes, expected = assert_as_accurate_as_autocast(partial(LanguageModel, name), **options), MODELS[name][1]
    assert {node: nodes[node] for node in expected} == expected


@pytest.mark.parametrize("name", slow_except(MODELS, "nemotron", "t5"))
def test_mixed_precision(name):
    check_mixed(name)


@pytest.mark.parametrize("name", slow_except(MODELS, "cohere", "mamba2"))
def test_stage_3_matches_ddp(name):
    def check():
        tasks = []
        assert_matches_ddp(
            lambda: tasks.append(Task(partial(LanguageModel, name))) or tasks[-1],
            stage_3(min_sharded_size=200),
            max_steps=2,
        )
        return {node: tasks[-1].model.nodes.count(node) for node in MODELS[name][1]}

    assert on_live_ranks(2, check) == [MODELS[name][1]] * 2


# The simulated GPU has no depthwise convolution, which Mamba2 needs.
@pytest.mark.gpu
@pytest.mark.parametrize("name", slow_except([name for name in MODELS if name != "mamba2"], "cohere"))
def test_on_a_gpu(name):
    on_live_gpus("one", lambda: check_mixed(name, trainer={"accelerator": accelerator()}))
