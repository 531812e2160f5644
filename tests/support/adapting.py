"""Runs of the `lora` recipe on tiny bases, and their check against peft."""

import shutil
from pathlib import Path
from unittest.mock import patch

import peft
import torch
from transformers import AutoTokenizer

from speed_strategy.cli.main import main
from speed_strategy.recipe.run import language_model
from support.exports import class_of
from support.tiny_models import tiny_model

_STORED = Path(__file__).parents[1] / "recipe" / "fixtures" / "stored"
TURN, END = 1, 2
LORA = ["run", "lora", "model.pretrained=base", "data.path=chats.jsonl", "data.sequence_length=48", "model.lora.r=2"]
LORA += ["trainer={max_steps: 2, accumulate_grad_batches: 1, accelerator: cpu, devices: 1, precision: 32-true}"]
LORA += ["optimizer={lr: 0.01, eps: 1e-4}", "trainer.peak_flops=1e12", "sample.max_new_tokens=0"]


def write_base(model_type, unlearnt=(END,), **options):
    """With chats, and a tokenizer whose template marks turns. The rows of `unlearnt` are zero."""
    model = tiny_model(model_type, 64, **options)
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        layer.weight.data[list(unlearnt)] = 0
    model.save_pretrained("base")
    AutoTokenizer.from_pretrained(_STORED / "base").save_pretrained("base")
    shutil.copy(_STORED / "chats.jsonl", ".")
    return model


def load(folder):
    return class_of(folder).from_pretrained(folder, dtype=torch.float32)


def train(*overrides):
    """The model as the run leaves it."""
    with patch.object(language_model.LanguageModelJob, "sample", autospec=True, return_value=None) as sample:
        assert main([*LORA, *overrides]) == 0
    return sample.call_args and sample.call_args.args[0].task.model


@torch.no_grad()
def assert_exports_are(model, run="lora-001", adapter=True):
    assert main(["export", f"runs/{run}", f"{run}-merged", "--dtype=fp32"]) == 0
    inputs = {"input_ids": torch.tensor([[TURN, 24, 22, 8, END, TURN, 4, 9, END, 5]]), "use_cache": False}
    expected, base = model.eval()(**inputs).logits, load("base")
    assert not torch.allclose(base(**inputs).logits, expected, atol=1e-4)
    torch.testing.assert_close(load(f"{run}-merged")(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
    if not adapter:
        return
    assert main(["export", f"runs/{run}", f"{run}-adapter", "--adapter"]) == 0
    adapted = peft.PeftModel.from_pretrained(base, f"{run}-adapter")
    torch.testing.assert_close(adapted(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
