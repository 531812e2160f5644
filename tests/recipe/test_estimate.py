import re

import pytest
from transformers import LlamaConfig

from speed_strategy.cli.main import main

SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_7B = [f"model.config.{key}={value}" for key, value in (SIZES | {"vocab_size": 32000}).items()]
OWN = """
import lightning.pytorch as pl
import torch

class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1024, 2**16, bias=False)

    def training_step(self, batch, index):
        self.log("loss", loss := self.layer(batch).relu().sum())
        return loss

    def configure_optimizers(self):
        return {"optimizer": torch.optim.SGD(self.parameters())}

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.zeros(4096, 1024), 4096)
"""


@pytest.fixture
def estimate(recipe_file, capsys):
    def run(*arguments, recipe=recipe_file):
        status = main(["estimate", str(recipe), *arguments])
        out, errors = capsys.readouterr()
        return status, out + errors

    return run


def gibs(text, mode):
    """The row's first three columns: state, training and peak."""
    assert f"\n{mode}  " in text
    row = next(line for line in text.splitlines() if line.startswith(f"{mode}  "))
    return [float(size) / (1024 if unit == "M" else 1) for size, unit in re.findall(r"([\d.]+) ([MG])iB", row)][:3]


def test_a_7b_model_is_estimated_for_gpus_that_are_not_here(estimate):
    batch = ["data.sequence_length=2048", "data.batch_size=2", "trainer.precision=bf16-mixed", "speed.stage=auto"]
    status, text = estimate(*LLAMA_7B, *batch, "--gpu-memory", "40GiB", "--ranks", "8")
    assert status == 0 and "6,738,415,616 parameters" in text
    state, training, _ = gibs(text, "stage 3")
    assert state == pytest.approx(16 * 6_738_415_616 / 8 / 2**30, rel=0.01)
    # Each layer keeps at least its input, and the gate's two inputs in bf16, for every token.
    assert training - state > 32 * 4096 * (4096 * 4 + 2 * 11008 * 2) / 2**30
    assert "stage=auto chooses stage 3." in text and "The fastest that fits is stage 3: speed.stage=3" in text


def test_other_ranks_can_be_estimated_inside_a_slurm_job(estimate, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    status, text = estimate("--ranks", "8")
    assert status == 0 and "Ranks: 8 on" in text


def test_lora_has_state_only_for_its_adapters(estimate):
    LlamaConfig(hidden_size=2048, num_hidden_layers=4).save_pretrained("no weights")
    lora = ["model.config=null", "model.pretrained=no weights", "data.tokenizer=builtin:bytes", "data.path=none.jsonl"]
    whole, adapted = (estimate(*lora, *more)[1] for more in ([], ["model.lora={r: 4, target_modules: all-linear}"]))
    assert gibs(adapted, "stage 2")[0] == pytest.approx(gibs(whole, "stage 2")[0] / 3, rel=0.02)


def test_a_module_of_ones_own_is_traced_on_its_first_batch(estimate, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "wide_module.py").write_text(OWN, encoding="utf-8")
    (tmp_path / "own.yaml").write_text("module: {class_path: wide_module.Wide}\ntrainer: {max_steps: 1}", "utf-8")
    status, text = estimate("trainer.precision=32-true", "--gpu-memory=80GB", recipe="own.yaml")
    assert status == 0 and "trained by SGD" in text and "first batch, (4096, 1024)" in text
    # The activation and its input's gradient take 1 GiB each, and the weight and its gradient a quarter each.
    assert gibs(text, "stage 2")[:2] == pytest.approx([0.25, 2.5], abs=0.02)


def test_a_recipe_that_fits_nowhere_says_so(estimate):
    status, text = estimate("--host-memory", "1MiB")
    assert status == 0 and "which does not fit" in text and "Nothing fits" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-memory", "24"], "--gpu-memory must be a size"),
        (["--ranks", "0"], "--ranks must be from 1"),
        (["--ranks", "3", "--hosts", "2"], "2 hosts can't share equally"),
        (["speed.shard_size=2", "--ranks", "3"], "doesn't divide the 3 ranks"),
        (["speed.activation_checkpointing=[Nothing]"], "Unknown module or class 'Nothing'"),
    ],
)
def test_bad_input_is_an_error_that_names_it(estimate, arguments, message):
    status, text = estimate(*arguments)
    assert status == 2 and message in text


@pytest.mark.parametrize("limit", ["1GiB", "1MiB"])
def test_a_run_with_stage_auto_knows_its_batch(speed_run, caplog, limit):
    status, out, errors = speed_run("speed.stage=auto", f"speed.memory_limit={limit}")
    assert status == (0 if limit == "1GiB" else 2)
    assert "Activations are those of 4 sequences of 16 tokens" in out + errors + caplog.text
