import math
import os
import re
from pathlib import Path

import pytest
import torch
from support import own_modules
from support.alone import UNEVEN, mean_loss, one_step_on, save_base
from support.objectives import answer_logits
from support.ranks import on_ranks
from support.recipes import PAIRS, shrunk, with_lines
from support.runs import curve, interrupted_at, overfitting, rows, steps_saved
from transformers import AutoModelForCausalLM

from speed_strategy.cli.main import main


@pytest.fixture
def speed(speed_run, capsys):
    def command(*arguments):
        capsys.readouterr()
        return main(list(arguments)), *capsys.readouterr()

    return command


def scores(result):
    status, output, error = result
    assert status == 0, error
    return {name: float(value) for name, value in re.findall(r"^(\w[\w ]*): ([\d.]+)", output, re.MULTILINE)}


def accuracy(model):
    answers = [answer_logits(model, pair["prompt"], pair["response"]) for pair in UNEVEN]
    return torch.cat([logits.argmax(-1) == targets for logits, targets in answers]).float().mean().item()


def test_the_first_validation_and_gradient_norm_are_the_base_s(recipe_file, tmp_path):
    base, command = save_base("llama"), ["run", "tiny.yaml", *one_step_on(UNEVEN), "trainer.devices=2"]
    setups = [["trainer.gradient_clip_val=0.01"], ["speed={stage: 3, min_sharded_size: 1}"], ["trainer.strategy=ddp"]]

    def train():
        os.chdir(tmp_path)
        for setup in setups:
            assert main([*command, "data.batch_size=1", *setup]) == 0

    on_ranks(2, train)
    (loss := mean_loss(base, UNEVEN)).backward()
    norm = torch.cat([param.grad.flatten() for param in base.parameters()]).norm().item()
    for number in (1, 2, 3):
        before, first = rows(f"tiny-00{number}")
        assert before == pytest.approx(
            {"step": 0, "validation_loss": loss.item(), "validation_perplexity": math.exp(loss.item()),
             "validation_accuracy": accuracy(base)}, rel=1e-5,
        )  # fmt: skip
        assert first["grad_norm"] == pytest.approx(norm, rel=1e-5)


def test_eval_gives_the_figures_of_transformers_for_a_run_and_for_its_export(speed_run, speed):
    save_base("llama")
    speed_run(*one_step_on(UNEVEN), "trainer.max_steps=6", "optimizer.lr=0.3")
    speed("export", "runs/tiny-001", "exported")
    model = AutoModelForCausalLM.from_pretrained("exported")
    loss, right = mean_loss(model, UNEVEN).item(), accuracy(model)
    assert 0 < right < 1 and rows("tiny-001")[-1]["validation_accuracy"] == pytest.approx(right)
    count = sum(len(pair["response"]) + 1 for pair in UNEVEN)
    expected = {"Tokens scored": count, "Loss": round(loss, 4), "Perplexity": round(math.exp(loss), 2)}
    for arguments in (
        ["runs/tiny-001"],
        ["runs/tiny-001", "--best", "data.path=held.jsonl"],
        ["exported", "data.path=held.jsonl"],
    ):
        assert scores(speed("eval", *arguments)) == pytest.approx(
            expected | {"Accuracy": round(100 * right, 1)}, rel=1e-4
        )
    one = scores(speed("eval", "exported", with_lines(UNEVEN[0]), "--dtype=bf16"))
    assert one["Loss"] == pytest.approx(mean_loss(model, UNEVEN[:1]).item(), rel=0.02)


def test_eval_counts_all_of_a_text(speed_run, speed):
    speed_run()
    assert scores(speed("eval", "runs/tiny-001"))["Loss"] == round(rows("tiny-001")[-1]["validation_loss"], 4)
    Path("short.txt").write_text("The number")
    assert scores(speed("eval", "runs/tiny-001", "data.path=short.txt"))["Tokens scored"] == 10


def test_eval_takes_a_dataset_s_held_out_split(speed_run, speed):
    speed_run("trainer.max_steps=1")
    os.mkdir("dataset")
    for split in ("train", "test"):
        Path(f"dataset/{split}.csv").write_text(f"text\n{split}")
    assert scores(speed("eval", "runs/tiny-001", "data.path=dataset"))["Tokens scored"] == len("test")


def test_eval_refuses_to_guess_which_rows_a_run_held_out(speed_run, speed):
    speed_run(with_lines(*PAIRS), "trainer.max_steps=1")
    assert "could change which rows" in speed("eval", "runs/tiny-001", "data.sequence_length=8")[2]
    with_lines(*reversed(PAIRS))
    assert "lines.jsonl has other contents" in speed("eval", "runs/tiny-001")[2]


def test_a_run_without_a_template_and_its_export_score_the_same_answers(speed, chat_folder):
    speed("run", "finetune", *shrunk("finetune", chat_folder), "data.chat_template=builtin:none")
    speed("export", "runs/finetune-001", "exported")
    expected = scores(speed("eval", "runs/finetune-001", with_lines(*PAIRS[:5])))
    with_text = with_lines(*(pair | {"text": "The number"} for pair in PAIRS[:5]))
    assert [scores(speed("eval", model, with_text)) for model in ("runs/finetune-001", "exported")] == [expected] * 2


def test_patience_without_validation_is_refused(speed_run, recipe_file):
    recipe_file.write_text(own_modules.RECIPE.replace("own_modules.Data", "own_modules.OnlyTraining"))
    assert "trainer.patience needs a validation loss" in speed_run("trainer.patience=1")[2]


def test_a_run_its_export_and_its_adapter_score_and_answer_alike(speed, chat_folder):
    speed("run", "lora", *shrunk("lora", chat_folder), "optimizer.lr=0.3", "trainer.precision=32-true")
    speed("export", "runs/lora-001", "merged")
    speed("export", "runs/lora-001", "adapter", "--adapter")
    results = [
        (
            scores(speed("eval", str(model), with_lines(*PAIRS[:5]))),
            speed("generate", str(model), "--prompt=The", "--top-k=1"),
        )
        for model in ("runs/lora-001", "merged", "adapter", chat_folder)
    ]
    assert results[0] == results[1] == results[2] != results[3]


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_the_best_checkpoint_stays_beside_the_last_and_patience_ends_the_run(speed_run, speed, kind):
    status, output, error = speed_run(*overfitting(), f"speed.checkpoint={kind}", "trainer.patience=2", "resume=true")
    assert status == 0, error
    losses = {row["step"]: row["validation_loss"] for row in rows("tiny-001")[1:] if "validation_loss" in row}
    best = min(losses, key=losses.get)
    assert max(losses) == best + 4 < 40 and f"best.ckpt, of step {best:.0f}" in output
    assert steps_saved("tiny-001") == (best, best + 4)
    speed("export", "runs/tiny-001", "best", "--best")
    assert scores(speed("eval", "best", "data.path=held.jsonl"))["Loss"] == round(losses[best], 4)
    assert speed("generate", "runs/tiny-001", "--best") == speed("generate", "best")
    assert (
        "has finished" in speed_run(*overfitting(), f"speed.checkpoint={kind}", "trainer.patience=2", "resume=true")[1]
    )


def test_an_interrupted_run_remembers_its_best_and_how_long_it_has_waited(speed_run):
    options = [*overfitting(), "trainer.patience=2", "resume=true"]
    speed_run(*options, "name=whole")
    best, last = steps_saved("whole-001")
    with interrupted_at(last):
        speed_run(*options)
    assert speed_run(*options)[0] == 0
    assert (steps_saved("tiny-001"), curve("tiny-001")) == ((best, last), curve("whole-001"))


def test_a_module_of_the_user_s_own_keeps_its_best_by_its_validation_loss(speed_run, recipe_file):
    recipe_file.write_text(own_modules.RECIPE)
    assert speed_run("trainer.validate_every_n_steps=1", "trainer.patience=1")[0] == 0
    losses = [row["val/loss"] for row in rows("tiny-001")]
    assert losses[:-1] == sorted(losses[:-1], reverse=True) and losses[-1] >= losses[-2]
    assert steps_saved("tiny-001") == (len(losses) - 1, len(losses))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/tiny-001", "--best"], "runs/tiny-001/best.ckpt. Give"),
        (["runs/tiny-002"], "no checkpoint at"),
        (["base"], "Add data.path=FILE"),
        (["runs/tiny-001", "data.path=absent.jsonl"], "absent.jsonl"),
        (["runs/tiny-001", "data.path=lines.jsonl"], "lines.jsonl, line 2"),
        (["runs/tiny-001", "optimizer.lr=1"], "only keys that describe data.path"),
    ],
)
def test_bad_input_is_one_line_before_any_weights_load(
    speed_run, speed, monkeypatch, pretrained_folder, arguments, message
):
    speed_run("trainer.max_steps=1", "trainer.keep_best=false")
    with_lines(PAIRS[0], {"prompt": "Why?", "response": 1})
    monkeypatch.setattr("speed_strategy.recipe.model.trained.plain_weights", None)
    status, output, error = speed("eval", *(str(pretrained_folder) if each == "base" else each for each in arguments))
    assert (status, output, error.count("\n"), message in error.replace(os.sep, "/")) == (2, "", 1, True), error
