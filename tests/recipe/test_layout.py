"""What the start-up probe finds, and how examples are batched as a result."""

import pytest
import torch
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.recipes import PAIRS, sequences_of, with_lines
from support.runs import curve, interrupted_at, rows, weights
from support.tiny_models import tiny_config, tiny_model
from transformers import AutoModelForCausalLM, LlamaConfig

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.batches import Traits
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.model.probe import choose_layout, probe

BLOOM = ["model.config=null", "model.config={model_type: bloom, hidden_size: 16, n_layer: 1, n_head: 2}"]


def without_weights(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def test_a_large_model_is_probed_without_weights_and_without_drawing_numbers():
    config = LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, attention_dropout=0.1)
    model, state = without_weights(config), torch.get_rng_state()
    assert probe(model, 2048) == Traits()
    assert torch.equal(torch.get_rng_state(), state) and torch.get_default_dtype() == torch.float32


def test_one_leaking_layer_is_found_behind_many_and_though_its_weights_are_zero():
    model = tiny_model("lfm2", num_hidden_layers=9, layer_types=["full_attention"] * 8 + ["conv"])
    torch.nn.init.zeros_(model.model.layers[8].conv.out_proj.weight)
    assert not probe(model, 64).packs


def test_a_scale_that_only_long_sequences_reach_stops_only_those_from_being_packed():
    model = without_weights(tiny_config("llama4_text", floor_scale=128))
    assert [probe(model, length).packs for length in (128, 256)] == [True, False]


def test_a_model_that_sees_ahead_is_refused(speed_run):
    save_base("bert", is_decoder=False)
    status, _, error = speed_run(*one_step_on(UNEVEN))
    assert status == 2 and "Add model.config.is_decoder=true" in error


def test_batches_by_length_are_nearly_full_and_no_larger_than_packed_ones(recipe_file):
    lines = [{"prompt": "p" * (1 + n * 7 % 29), "response": "r" * (1 + n * 11 % 31)} for n in range(400)]
    recipe = load_recipe(recipe_file, [with_lines(*lines), "data.sequence_length=64", "trainer.max_steps=30"])
    sequences = sequences_of(recipe)
    layout = choose_layout(recipe, without_weights(tiny_config("mpt")), sequences)
    data = TrainingData(recipe, layout.arrange(sequences), None, layout)
    masks = [batch["attention_mask"] for batch in data.interval(0, rank=0, world_size=1)]
    assert max(mask.numel() for mask in [*masks, *(each["input_ids"] for each in data.validation(0, 1))]) <= 4 * 64
    assert sum(mask.sum() for mask in masks) / len(masks) > 0.85 * 4 * 64


def test_examples_that_share_rows_leave_little_padding(recipe_file):
    lines = [{"prompt": "p" * (1 + n * 7 % 29), "response": "r" * (1 + n * 11 % 31)} for n in range(400)]
    options = [with_lines(*lines), "data.sequence_length=128", "data.batch_size=8", "data.packing=false"]
    shares = []
    for padding_free in ("false", "true"):
        recipe = load_recipe(recipe_file, [*options, f"data.padding_free={padding_free}"])
        batches = TrainingData(recipe, sequences_of(recipe), None).interval(0, rank=0, world_size=1)
        masks = [batch["attention_mask"] for batch in batches]
        assert max(mask.shape[1] for mask in masks) <= 128
        shares.append(torch.cat([mask.flatten() for mask in masks]).float().mean())
    assert shares[0] < 0.75 and shares[1] > 0.9


def test_a_run_by_length_resumes_exactly(speed_run):
    overrides = [*BLOOM, with_lines(*PAIRS), "data.sequence_length=32", "data.batch_size=2", "resume=true"]
    overrides += ["trainer.accumulate_grad_batches=2", "trainer.checkpoint_every_n_steps=2", "sample.max_new_tokens=0"]
    assert "Batching examples by length: this bloom" in speed_run(*overrides, "name=whole")[1]
    with interrupted_at(3):
        speed_run(*overrides)
    assert speed_run(*overrides)[0] == 0
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))


@pytest.mark.parametrize(("limit", "parts"), [(21, 1), (19, 4)], ids=["padding", "long examples"])
def test_nothing_rescales_the_positions_of_a_short_example(speed_run, limit, parts):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 4.0}
    base = save_base("llama", rope_parameters=rope | {"original_max_position_embeddings": limit})
    status, output, error = speed_run(*one_step_on(UNEVEN), f"trainer.accumulate_grad_batches={parts}")
    assert status == 0, error
    assert ("rescales the positions" in output) == (limit == 19)
    assert_step_follows("tiny-001", base, mean_loss(base, UNEVEN))


def test_a_loss_that_counts_masked_padding_gets_none(speed_run):
    base = save_base("bamba", z_loss_coefficient=0.01)
    status, output, error = speed_run(*one_step_on(UNEVEN), "optimizer.lr=1e-30")
    assert status == 0 and "each has a micro-batch to itself" in output, error
    assert rows("tiny-001")[-1]["validation_loss"] == pytest.approx(mean_loss(base, UNEVEN).item(), abs=2e-5)
