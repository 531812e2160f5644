"""The data-efficiency sections. tests/composer/test_recipe_techniques.py sets Composer's runs beside these."""

import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from support.fitting import assert_close, make_trainer
from support.recipes import SECTIONS, sequences_of, with_sections
from support.runs import checkpoint, tensors
from torch.utils.data import DataLoader, RandomSampler
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy.data import DataAnalyzer
from speed_strategy.data.analysis import open_metric
from speed_strategy.data.fingerprint import hash_arrays
from speed_strategy.data.metrics import VocabularyRarity
from speed_strategy.lightning import Curriculum, SequenceLengthWarmup, TokenBudget, TokenDropping
from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.batches import collate
from speed_strategy.recipe.run.analysis import analyze
from speed_strategy.recipe.run.optimizer import build_optimizer


def figure(output, label):
    return float(re.search(rf"{label}: (\S+)", output)[1].replace(",", ""))


class Script(LightningModule):
    """What a user would write in place of the recipe."""

    learnt = 0

    def __init__(self, recipe, config):
        super().__init__()
        torch.manual_seed(recipe.seed)
        self.recipe, self.model = recipe, AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))

    def training_step(self, batch):
        count = (batch["labels"][:, 1:] != -100).sum()
        self.learnt += count
        return self.model(**batch, use_cache=False).loss * count * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            param.grad /= self.learnt
        self.learnt = 0

    def configure_optimizers(self):
        return build_optimizer(self, self.recipe, 0)


@pytest.mark.parametrize("names", [tuple(SECTIONS), ("curriculum",), ("token_budget",)], ids="+".join)
def test_sections_train_as_the_callbacks_do_in_a_script(run, recipe_file, names):
    overrides = with_sections(*names)
    if names == ("token_budget",):
        # Within one pass, whose last step a script would end early.
        overrides.append("trainer.max_steps=5")
    output, recipe = run(*overrides), load_recipe(recipe_file, overrides)
    (analysis,) = Path("runs/analysis").iterdir()
    make = {
        "curriculum": lambda section: Curriculum(analysis, **section, seed=3),
        "sequence_length_warmup": lambda section: SequenceLengthWarmup(**section),
        "token_budget": lambda section: TokenBudget(analysis, **section, seed=3),
        "token_dropping": lambda section: TokenDropping(**section, seed=3),
    }
    callbacks = [make[name](yaml.safe_load(SECTIONS[name])) for name in names]
    script, rows = Script(recipe, checkpoint("tiny-001")["model_config"]), sequences_of(recipe).train
    options = {"max_steps": recipe.trainer.max_steps, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    loader = DataLoader(rows, 4, sampler=RandomSampler(rows, num_samples=56), collate_fn=collate)
    make_trainer("auto", callbacks=callbacks, **options).fit(script, loader)
    assert_close(tensors("tiny-001"), script.state_dict())
    assert figure(output, "Tokens trained on") == callbacks[0].tokens


def test_resuming_equals_not_stopping_and_reuses_the_analysis(run):
    overrides = with_sections(*SECTIONS)
    whole = run(*overrides)
    assert "Analysis: vocab_rarity computed, seqlen computed" in whole
    assert re.search(r"step 3/7 .* vocab_rarity 60%  length 8  kept 6 ", whole)
    written = {path: path.stat().st_mtime_ns for path in Path("runs/analysis").rglob("*.bin")}
    run(*overrides, "trainer.max_steps=4")
    resumed = run(*overrides, "resume=runs/tiny-002/last.ckpt")
    assert "Analysis: vocab_rarity reused, seqlen reused" in resumed
    assert written and written == {path: path.stat().st_mtime_ns for path in Path("runs/analysis").rglob("*.bin")}
    assert_close(tensors("tiny-003"), tensors("tiny-001"), 0)
    assert figure(resumed, "Tokens trained on") == figure(whole, "Tokens trained on")


def test_an_analysis_of_the_sequences_as_one_matrix_is_reused_as_it_is(recipe_file):
    """Earlier versions analysed packed text in that form."""
    rows = sequences_of(load_recipe(recipe_file)).train
    matrix = torch.stack([row["input_ids"] for row in rows]).int()
    folder = Path("runs/analysis", hash_arrays(matrix, torch.tensor([len(row) for row in matrix])))
    DataAnalyzer(
        matrix, metric_names=["vocab_rarity"], metric_functions=[VocabularyRarity()], save_path=folder
    ).run_map_reduce()
    written = {path: path.read_bytes() for path in folder.rglob("*_*.*")}
    analysis = analyze(rows, ["vocab_rarity", "seqlen"], None, "runs")
    assert (analysis.folder, analysis.computed) == (folder, ["seqlen"])
    assert written and written == {path: path.read_bytes() for path in written}
    open_metric(folder, "vocab_rarity").check(rows)


def test_a_changed_letter_gets_an_analysis_of_its_own(run):
    overrides = [*with_sections("curriculum"), "trainer.max_steps=1"]
    run(*overrides)
    path = Path("documents.jsonl")
    path.write_text(path.read_text().replace("after", "aftex", 1))
    assert "vocab_rarity computed" in run(*overrides)
    assert len(list(Path("runs/analysis").iterdir())) == 2


def test_a_pretrained_model_s_loss_orders_the_data(run, pretrained_folder):
    model = [f"model.pretrained={pretrained_folder}", "model.config=null", "trainer.max_steps=1"]
    for state in "computed", "reused":
        assert f"Analysis: loss {state}" in run(*model, "curriculum.by_percentile.loss={start: 10, end: 90, steps: 4}")


def test_padding_is_not_validated(run, recipe_file):
    overrides = with_sections()
    output, recipe = run(*overrides), load_recipe(recipe_file, overrides)
    script, rows = Script(recipe, checkpoint("tiny-001")["model_config"]), sequences_of(recipe).validation
    script.load_state_dict(tensors("tiny-001"))
    counts = [len(row["input_ids"]) - 1 for row in rows]
    assert len(set(counts)) > 1
    total = sum(script.model(**collate([row])).loss.item() * count for row, count in zip(rows, counts, strict=True))
    expected = math.exp(total / sum(counts))
    assert figure(output, "Validation perplexity") == pytest.approx(expected, abs=0.01)


def test_the_curriculum_recipe_trains_from_text(run, recipe_file):
    recipe_file.write_text(find_recipe("curriculum").read_text())
    small = ["trainer.devices=1", "trainer.accelerator=cpu", "trainer.precision=32-true", "sample.max_new_tokens=2"]
    output = run(*small, "trainer.max_steps=2", "data.validation_fraction=0.001")
    assert "vocab_rarity computed" in output
    assert figure(output, "Tokens trained on") == 2 * 8 * 64


RAMP = "{start: 4, end: 16, steps: 3}"
TWO_BLOCKS = "model.config.num_hidden_layers=2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.packing=1"], "data.packing must be true or false"),
        (["data.packing=false", "data.sequence_length=2048"], "need a sequence each"),
        (["curriculum=true"], "curriculum must be a section"),
        ([f"curriculum.by_percentil.seqlen={RAMP}"], "Did you mean 'curriculum.by_percentile'"),
        ([f"curriculum.by_value.rarity={RAMP}"], "Did you mean 'vocab_rarity'"),
        (["curriculum.by_value=3"], "by_value must be a dict"),
        (["curriculum.by_value.vocab_rarity={start: 4, end: 9, step: 3}"], "Did you mean 'steps'"),
        ([f"curriculum.by_value.vocab_rarity={RAMP}"], "In the curriculum section: The curriculum's pool is empty"),
        ([f"curriculum.by_value.seqlen={RAMP}"], "Add data.packing=false"),
        ([f"curriculum.by_value.loss={RAMP}"], "needs model.pretrained"),
        ([f"curriculum.by_percentile.vocab_rarity={RAMP}", "output_dir=text.txt"], "Set output_dir to a writable"),
        (["sequence_length_warmup.mode=reshape"], "sequence_length_warmup.schedule has no value"),
        (["sequence_length_warmup.schedule={values: [8, 1], until: [2]}"], "length at step 3 is 1"),
        (["token_budget.max_tokens=64"], "token_budget needs sequences of different lengths"),
        (["token_budget.max_tokens=8", "data.packing=false"], "In the token_budget section: max_tokens=8 is too few"),
        (["token_dropping.schedule=8"], "In the token_dropping section: Expected a Schedule"),
        ([TWO_BLOCKS, f"token_dropping.schedule={RAMP}"], "the model has only 2"),
        ([TWO_BLOCKS, f"token_dropping={{schedule: {RAMP}, layers: [0], layouts: {{position_ids: b.t}}}}"], "as 'b.t'"),
    ],
)
def test_bad_input_fails_in_one_line_before_a_run_starts(speed_run, overrides, message):
    status, output, error = speed_run(*overrides)
    assert (status, output, error.count("speed: error")) == (2, "", 1)
    assert message in error.splitlines()[-1]
    assert not list(Path().glob("runs/tiny*"))
