import os
import shutil

import pytest
from support.alone import UNEVEN, save_base
from support.objectives import assert_run_descends, distillation_loss, two_epochs
from support.ranks import on_ranks
from support.recipes import PAIRS, with_lines
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from speed_strategy.cli.main import main
from speed_strategy.fusion.logits.lazy import Product
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.run.estimate import Target, estimate

DISTILL = "{name: distill, teacher: teacher, temperature: 2, alpha: %s}"


@pytest.mark.parametrize(
    ("family", "alpha", "overrides"),
    [
        # A head computes its logits at once for a row of no more tokens than its width, which 64 would leave.
        ("qwen2", 0.5, ["data.sequence_length=56", "data.batch_size=1", "trainer.accumulate_grad_batches=3"]),
        ("bloom", 1.0, ["data.batch_size=3"]),
    ],
    ids=["packed", "a teacher that can't pack"],
)
def test_it_follows_the_teacher_on_each_example_alone(speed_run, monkeypatch, family, alpha, overrides):
    base = save_base("llama")
    teacher = save_base(family, folder="teacher", hidden_size=16, vocab_size=base.config.vocab_size + 7).eval()
    deferred, read = [], Product.read
    monkeypatch.setattr(
        Product, "read", lambda self, *args: deferred.append(len(self.operands) > 1) or read(self, *args)
    )
    status, _, error = speed_run(*two_epochs(UNEVEN, DISTILL % alpha), *overrides)
    assert status == 0, error
    assert_run_descends("tiny-001", base, lambda model: distillation_loss(model, teacher, alpha=alpha))
    assert not any(deferred)


def test_ranks_shard_the_teacher_and_the_export_is_the_student(recipe_file, tmp_path):
    base = save_base("llama")
    teacher = save_base("qwen2", folder="teacher", vocab_size=base.config.vocab_size + 7)
    command = ["run", "tiny.yaml", *two_epochs(UNEVEN, DISTILL % 0.5), "trainer.devices=2"]

    def train():
        os.chdir(tmp_path)
        assert main([*command, "speed={stage: 3, min_sharded_size: 1, save_frozen: false}"]) == 0
        assert main([*command, "speed.stage=auto"]) == 0

    on_ranks(2, train)
    for run in ("tiny-001", "tiny-002"):
        trained = assert_run_descends(run, base, lambda model: distillation_loss(model, teacher))
    assert main(["export", "runs/tiny-001", "student"]) == 0
    assert type(trained).from_pretrained("student").state_dict().keys() == trained.state_dict().keys()


def test_the_estimate_counts_the_teacher(recipe_file):
    save_base("llama")
    teacher = save_base("llama", folder="teacher", hidden_size=256, intermediate_size=1024)

    def needs(objective):
        found = estimate(load_recipe(recipe_file, two_epochs(UNEVEN, objective)), Target())
        return found.own[0].footprint.training

    assert needs(DISTILL % 0.5) - needs("null") >= 4 * teacher.num_parameters()


def test_a_teacher_that_doesn_t_fit_the_student_is_refused(speed_run, pretrained_folder):
    def refusal(teacher):
        objective = f"objective={{name: distill, teacher: {teacher}}}"
        status, _, error = speed_run(f"model={{pretrained: {pretrained_folder}}}", with_lines(*PAIRS), objective)
        assert (status, error.count("\n")) == (2, 1), error
        return error

    shutil.copytree(pretrained_folder, "other")
    words = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{number}": number for number in range(1, 40)}, "<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained("other")
    assert "has another tokenizer" in refusal("other")
    save_base("llama", folder="narrow", vocab_size=44)
    assert "predicts 44 tokens, and the student 48" in refusal("narrow")
    os.mkdir("empty")
    assert "For objective.teacher=empty: Cannot load empty" in refusal("empty")
