"""Runs that commit 6cd7ad6 stored. fixtures/write_stored.py says how they were made."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.runs import checkpoint, tensors
from support.tiny_models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from speed_strategy.cli.main import main

STORED = Path(__file__).parent / "fixtures" / "stored"
COMMANDS = json.loads((STORED / "commands.json").read_text())
each_run = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture
def speed(speed_run, tmp_path, capsys):
    """The command, in a copy of the stored folder. It gives what was printed."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("runs/*/recipe.yaml"):
        values = yaml.safe_load(path.read_text())
        for section, key in (values["model"], "pretrained"), (values["data"], "path"), (values, "output_dir"):
            section[key] = str(tmp_path.resolve() / section[key].removeprefix("FOLDER/"))
        path.write_text(yaml.safe_dump(values))

    def run(*arguments):
        status, (output, error) = main(arguments), capsys.readouterr()
        assert status == 0, error
        return output

    return run


@each_run
@pytest.mark.parametrize(("resume", "folder"), [("true", "001"), ("runs/{}-001", "002")])
def test_run_resumes_as_what_it_was(speed, name, resume, folder):
    old = checkpoint(f"{name}-001")
    speed("run", name, *COMMANDS[name], f"resume={resume.format(name)}")
    new = checkpoint(f"{name}-{folder}")
    assert new["global_step"] == 4 and new["state_dict"].keys() == old["state_dict"].keys()
    assert any("vision_tower" in key for key in new["state_dict"])
    assert {int(state["step"]) for state in new["optimizer_states"][0]["state"].values()} == {4}
    speed("export", f"runs/{name}-{folder}", "exported")


@each_run
def test_resumed_run_starts_from_the_stored_weights(speed, name):
    speed("run", name, *COMMANDS[name], f"resume=runs/{name}-001", "optimizer.lr=1e-12")
    torch.testing.assert_close(*(tensors(f"{name}-00{n}") for n in (1, 2)))


def test_stored_tokens_are_not_used(speed):
    speed("run", "finetune", *COMMANDS["finetune"], "resume=true")
    assert len(list(Path("runs/tokens").glob("*/ids.bin"))) == 2


@each_run
def test_run_exports_and_generates_as_it_did(speed, name):
    speed("export", f"runs/{name}-001", "exported")
    model, expected = AutoModelForCausalLM.from_pretrained("exported"), load_file(f"{name}.safetensors")
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=1e-7, rtol=1e-6)
    tokenizer = AutoTokenizer.from_pretrained("exported")
    prompt = tokenizer("<turn>user one<end><turn>assistant ", return_tensors="pt").input_ids
    answer = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, prompt.shape[1] :]
    output = speed("generate", f"runs/{name}-001", "--prompt=one", "--temperature=0", "--max-new-tokens=3")
    assert (text := tokenizer.decode(answer, skip_special_tokens=True).strip()) and output.strip().endswith(text)


def test_adapter_is_exported_as_it_was(speed):
    speed("export", "runs/lora-001", "adapter", "--adapter")
    ours, expected = load_file("adapter/adapter_model.safetensors"), load_file("adapter.safetensors")
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)
    merged = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter").merge_and_unload()
    torch.testing.assert_close(dict(merged.named_parameters()), load_file("lora.safetensors"))


@pytest.mark.parametrize(("fraction", "folder"), [(0.05, "finetune-001"), (0.1, "finetune-002")])
def test_key_that_a_stored_recipe_lacks_counts_as_its_default(speed, fraction, folder):
    path = Path("runs/finetune-001/recipe.yaml")
    values = yaml.safe_load(path.read_text())
    del values["data"]["validation_fraction"], values["logger"], values["token_budget"], values["datamodule"]
    path.write_text(yaml.safe_dump(values))
    assert folder in speed(
        "run", "finetune", *COMMANDS["finetune"], f"data.validation_fraction={fraction}", "resume=true"
    )


@each_run
def test_run_of_a_multimodal_bases_text_part_goes_on_with_that(speed, name):
    """That commit loaded a Qwen3.5 with AutoModelForCausalLM, as this one does if the base names that class."""
    tiny_model("qwen3_5").save_pretrained("base")
    whole = Path("base/config.json").read_text()
    Path("base/config.json").write_text(whole.replace("ForConditionalGeneration", "ForCausalLM"))
    speed("run", name, *COMMANDS[name], "trainer.max_steps=1")
    Path("base/config.json").write_text(whole)
    speed("run", name, *COMMANDS[name], "trainer.max_steps=2", f"resume=runs/{name}-002")
    assert checkpoint(f"{name}-003")["model_config"]["model_type"] == "qwen3_5_text"
    assert "has only the qwen3_5_text of its qwen3_5" in speed("export", f"runs/{name}-003", "exported")
