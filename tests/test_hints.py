"""An unknown name gets a suggestion only if it misspells a valid one."""

import dataclasses

import peft
import pytest

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.lora import checked_options
from speed_strategy.recipe.config.model import ModelSection
from speed_strategy.recipe.errors import RecipeError

VALID = """
    lora_alpha alpha_pattern use_rslora adam adamw adamw_8bit bf16 fp32 bf16-mixed stage response text comms_logger
    flash_attention_2 warmup_max_lr decoder_layers eos_token_id attention_bias zero_optimization
    data.sequence_length data.tokenizer trainer.max_steps
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("alpha", "lora_alpha"),
        ("alpha_lora", "lora_alpha"),
        ("adamw8bit", "adamw_8bit"),
        ("AdamW", "adamw"),
        ("stgae", "stage"),
        ("tsage", "stage"),
        ("txt", "text"),
        ("bfloat16", "bf16"),
        ("float32", "fp32"),
        ("bf16-mix", "bf16-mixed"),
        ("zero_optimisaton", "zero_optimization"),
        ("data.seq_len", "data.sequence_length"),
        ("trainer.steps", "trainer.max_steps"),
    ],
)
def test_a_misspelling_gets_a_hint(name, meant):
    assert f"Did you mean {meant!r}?" in unknown_name_message("key", name, VALID)


def test_another_name_gets_only_the_list():
    others = "use_dora chosen nadam adamax adamw_4bit fp16 flash_attention_4 warmup_min_lr encoder_layers eoi_token_id"
    for name in (*others.split(), "comms_config", "bias", "data.token", "trainer.max_time", "", "x" * 10_000):
        assert unknown_name_message("key", name, VALID) == f"Unknown key {name!r}. Valid: {', '.join(sorted(VALID))}."


def test_no_key_of_peft_is_taken_for_another():
    for field in dataclasses.fields(peft.LoraConfig):
        with pytest.raises(RecipeError, match=f"^(?!.*Did you mean).*{field.name}"):
            checked_options({field.name: object()})


@pytest.mark.parametrize(("key", "hinted"), [("type", True), ("modeltype", True), ("layer_types", False)])
def test_only_a_misspelt_model_type_is_taken_for_it(key, hinted):
    with pytest.raises(RecipeError, match="names no model") as error:
        ModelSection(config={key: "llama"}).require_model()
    assert ("Did you mean" in str(error.value)) == hinted
