"""`speed preview`, and the example that a run shows."""

import re
import shutil
from pathlib import Path

import pytest
from support.chats import CHATML, save_tokenizer, with_template
from support.recipes import conversation, with_lines

from speed_strategy.cli.main import main


@pytest.fixture
def preview(speed_run, recipe_file, capsys):
    def preview(*arguments):
        status = main(["preview", str(recipe_file), *arguments])
        return status, *capsys.readouterr()

    return preview


def test_preview_marks_what_is_learnt_and_counts_what_is_lost(preview):
    texts = [("世?\n", "é\n\x1b!"), ("long", "a" * 20), ("q" * 20, "late"), ("c", "d")]
    lines = with_lines(*({"prompt": prompt, "response": response, "id": 1} for prompt, response in texts))
    assert preview(lines, "--examples", "9") == (0, """\
Example 1 of 3, for training: 11 tokens, 6 learnt
   given | 世?\\n
  LEARNT | é\\n
  LEARNT | \\x1b!<|end|>

Example 2 of 3, for training: 16 tokens, 12 learnt, and 9 more cut off
   given | long
  LEARNT | aaaaaaaaaaaa

Example 3 of 3, for validation: 3 tokens, 2 learnt
   given | c
  LEARNT | d<|end|>

Data: 27 tokens for training (18 in answers) and 3 for validation
In data.path: 1 of 4 examples cut short
In data.path: 1 of 4 examples left out, whose answers start too late
In data.path: 34 of 64 tokens don't fit into sequences of 16
In data.path: fields not used: id
""", "")  # fmt: skip
    assert re.findall(r"Example (\d)", preview(lines, "--start", "2", "--examples", "1")[1]) == ["2"]


def test_preview_keeps_the_space_that_starts_an_answer(preview):
    tokenizer = save_tokenizer("words", "A A A", "a space in front")
    output = preview(
        with_lines(*[conversation("Q", "A")] * 2), tokenizer, with_template("parts only"), "data.sequence_length=99"
    )[1]
    assert "   given | user: Q<e>assistant:\n  LEARNT |  A<e></s>\n" in output


def test_preview_needs_no_weights_and_makes_no_run(preview, chat_folder):
    shutil.copytree(chat_folder, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    status, output, error = preview("model.pretrained=base", "model.config=null")
    assert status == 0 and "  LEARNT | " in output, error
    assert [path.name for path in Path("runs").iterdir()] == ["tokens"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--start", "0"], "--start at least 1"), (["data.path=absent"], "Cannot read data.path")],
)
def test_preview_explains_bad_input(preview, arguments, message):
    status, _, error = preview(*arguments)
    assert status == 2 and message in error


def test_run_shows_its_first_example_as_preview_does(preview, speed_run):
    overrides = [with_lines(conversation("Q", "A", "R" * 999, "B"), conversation("Q", "A")), CHATML]
    overrides += ["data.sequence_length=1200", "data.batch_size=1", "trainer.max_steps=1"]
    shown = preview(*overrides, "--examples", "1")[1].partition("\n\n")[0]
    first, last = re.split(r"R{999}", shown)
    output = speed_run(*overrides)[1]
    assert re.search(rf"{re.escape(first)}R+ \[\.\.\. 749 characters \.\.\.\] R+{re.escape(last)}", output)
