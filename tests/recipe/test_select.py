"""A recipe's select section."""

import io
import json
import os
import shutil
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pytest
from support.alone import UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.ranks import on_ranks, rank
from support.recipes import conversation, with_lines
from support.runs import curve, interrupted_at, rows, weights

from speed_strategy.cli.main import main
from speed_strategy.data.metrics import SequenceLength
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.sequences import load_split
from speed_strategy.recipe.data.tokenizer import ByteTokenizer
from speed_strategy.recipe.run.selection import select

EXACT, NEAR, OVERLAP = (
    f"select.by_value.{name}=0" for name in ("exact_duplicate", "near_duplicate", "validation_overlap")
)
DPO = ["objective.name=dpo", "model.pretrained=unread", "model.config=null"]


def words(seed, length=120):
    return bytes(np.random.default_rng(seed).integers(97, 123, length).tolist()).decode()


A, B, C, D = map(words, range(4))
LIKE_A = A[:60] + "?" + A[61:]


def texts(*documents):
    return [{"text": text} for text in documents]


def held_out(*lines):
    Path("held.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return "data.validation_path=held.jsonl"


@pytest.fixture
def selected(recipe_file):
    def load(lines, *overrides):
        recipe = load_recipe(recipe_file, [with_lines(*lines), *overrides])
        return select(recipe, load_split(recipe, ByteTokenizer()), None).sequences(recipe.data)

    return load


def samples(rows):
    return [{key: value.tolist() for key, value in row.items()} for row in rows]


def spelt(rows):
    return [bytes(rows.corpus.ids[stretch][:-1].tolist()).decode() for stretch in rows.stretches()]


@pytest.mark.parametrize("layout", ["data.packing=true", "data.packing=false", "data.separate_documents=true"])
@pytest.mark.parametrize(
    ("sections", "kept", "note"),
    [
        ([EXACT], [A, B, LIKE_A, C], "1 of 5 documents (1 for exact_duplicate)"),
        ([NEAR, OVERLAP], [A, B], "3 of 5 documents (2 for near_duplicate, 1 for validation_overlap)"),
    ],
    ids=["exact", "near"],
)
def test_training_is_as_on_a_file_of_the_kept_documents(selected, layout, sections, kept, note):
    options = [layout, held_out(*texts(D, C[:-1] + "!", D))]
    chosen = selected(texts(A, B, A, LIKE_A, C), *options, *sections)
    plain = selected(texts(*kept), *options)
    assert samples(chosen.train) == samples(plain.train) and samples(chosen.validation) == samples(plain.validation)
    assert f"Select leaves out {note}" in chosen.omitted


def test_overlap_is_with_what_is_held_out_and_no_analysis_is_stale(selected):
    lines, options = texts(A, B, C, LIKE_A), ["data.sequence_length=121", OVERLAP]
    assert spelt(selected(lines, *options).train) == [B, C]
    assert spelt(selected(lines, *options, held_out(*texts(B))).train) == [A, C, LIKE_A]
    assert spelt(selected(lines, *options, held_out(*texts(C))).train) == [A, B, LIKE_A]
    assert spelt(selected(texts(A, C, B, LIKE_A), *options, held_out(*texts(C))).train) == [A, B, LIKE_A]


def test_chats_are_not_alike_for_sharing_a_long_prompt(selected):
    rules, passage = words(7, 900), words(8, 900)
    distinct = [(rules + item, "yes") for item in (A, B, C, D)] + [(passage + f"{n}?", words(n, 30)) for n in (10, 11)]
    lines = [{"prompt": prompt, "response": answer} for prompt, answer in [*distinct, (rules + LIKE_A, "yes")]]
    validation = held_out({"prompt": rules + words(9), "response": "yes"}, lines[1])
    chosen = selected(lines, "data.sequence_length=2048", validation, NEAR, OVERLAP)
    assert spelt(chosen.train) == ["".join(each) for each in (distinct[0], *distinct[2:])]


def test_a_chat_is_no_copy_for_having_the_prompt_of_one_and_the_answer_of_another(selected):
    asked = [(A, "yes"), (B, "no"), (A, "no"), (C, "no"), (LIKE_A, "no"), (D, "no")]
    lines = [{"prompt": prompt, "response": answer} for prompt, answer in asked]
    validation = held_out({"prompt": C, "response": "yes"}, lines[-1])
    chosen = selected(lines, "data.sequence_length=256", validation, NEAR, OVERLAP)
    assert spelt(chosen.train) == ["".join(each) for each in asked[:4]]


def test_the_examples_of_one_dialogue_stay_or_go_together(selected):
    template = "{% for m in messages %}{{ m.content if loop.last else m.content.split('|')[-1] }};{% endfor %}"
    Path("rewriting.jinja").write_text(template)
    dialogue = conversation(A + B, "hm|" + C, "And?", "so|" + C)
    options = ["data.chat_template=rewriting.jinja", "data.sequence_length=600", held_out(conversation(D, D))]
    chosen = selected([dialogue, conversation(B, D), dialogue], *options, NEAR)
    assert spelt(chosen.train) == spelt(selected([dialogue, conversation(B, D)], *options).train)
    assert len(chosen.train.starts) == 3 and "Select leaves out 1 of 3 examples" in chosen.omitted[-1]


def test_a_pair_is_a_copy_only_with_both_its_answers(selected):
    pairs = [{"prompt": "q", "chosen": "a", "rejected": answer} for answer in "bcbde"]
    assert spelt(selected(pairs, *DPO, EXACT).train) == ["qa", "qb", "qa", "qc", "qa", "qd"]


def test_weights_repeat_and_thin_out_and_the_sources_keep_their_shares(selected):
    options = ["data.packing=false", held_out(*texts(D))]
    chosen = selected(texts("a", "bbb"), *options, "select.weights.seqlen=1")
    assert spelt(chosen.train) == ["a", "bbb", "bbb", "a", "bbb", "bbb"]
    thinned = selected(texts(*(f"{n:03}" for n in range(40))), *options, "select.weights.seqlen=-1")
    assert len(set(spelt(thinned.train))) == len(thinned.train) == 10
    Path("other.jsonl").write_text("\n".join(map(json.dumps, texts("a", "x", "x", "x"))))
    paths = "data.path=[{path: lines.jsonl, weight: 1}, {path: other.jsonl, weight: 1}]"
    assert Counter(spelt(selected(texts("a", "b"), *options, paths, EXACT).train)) == {"a": 1, "b": 1, "x": 2}


def test_two_ranks_train_on_the_examples_of_the_lowest_loss(recipe_file, tmp_path):
    base = save_base("llama")
    easiest = sorted(UNEVEN, key=lambda pair: mean_loss(base, [{"text": pair["prompt"] + pair["response"]}]))[:3]
    command = ["run", "tiny.yaml", *one_step_on(UNEVEN), "trainer.devices=2", "trainer.strategy=speed_stage_3"]
    command += ["trainer.max_epochs=1", "select.by_percentile.loss=50"]

    def train():
        os.chdir(tmp_path)
        measure, calls = SequenceLength.measure, []
        SequenceLength.measure = lambda *args: calls.append(None) or measure(*args)
        assert main([*command, "select.by_value.seqlen=99"]) == 0
        return bool(calls)

    assert sorted(on_ranks(2, train)) == [False, True]
    assert_step_follows("tiny-001", base, mean_loss(base, easiest))
    assert rows("tiny-001")[0]["validation_loss"] == pytest.approx(mean_loss(base, UNEVEN).item(), abs=2e-5)


@pytest.mark.slow
def test_ranks_that_select_differently_stop(recipe_file, tmp_path):
    command = [
        "run",
        "tiny.yaml",
        with_lines(*texts(A, B, C + C, D)),
        "trainer.devices=2",
        "select.by_value.seqlen=200",
    ]

    def train():
        os.chdir(tmp_path)
        if rank():
            SequenceLength.measure = lambda self, tokens: tokens.lengths * 0
        with redirect_stderr(io.StringIO()) as error:
            return main([*command, f"output_dir=host{rank()}"]), "selected different examples" in error.getvalue()

    assert on_ranks(2, train) == [(2, True)] * 2


def test_a_run_resumes_exactly_unless_its_selection_is_another(speed_run, capsys, monkeypatch):
    options = [with_lines(*texts(A, B, A, C + "longer", D)), "trainer.checkpoint_every_n_steps=2", "resume=true"]
    options += ["sample.max_new_tokens=0", "select.by_value.seqlen=121", EXACT]
    assert "Select leaves out 2 of 5 documents" in speed_run(*options, "name=whole")[1]
    with interrupted_at(3):
        speed_run(*options)
    assert "Starting anew, since runs/tiny-001 has another select" in speed_run(*options, NEAR)[1]
    with monkeypatch.context() as patch:
        shutil.rmtree("runs/analysis")
        patch.setattr(SequenceLength, "measure", lambda self, tokens: tokens.lengths * 0)
        assert "the select section keeps other examples" in speed_run(*options)[2]
    shutil.rmtree("runs/analysis")
    assert speed_run(*options)[0] == 0
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert main(["eval", "runs/tiny-001"]) == 0
    assert f"Loss: {rows('tiny-001')[-1]['validation_loss']:.4f}" in capsys.readouterr().out


def test_preview_shows_what_is_kept(recipe_file, capsys):
    lines = with_lines(*texts("one", "one", "two", "end"))
    assert main(["preview", "tiny.yaml", lines, "data.packing=false", EXACT]) == 0
    output = capsys.readouterr().out
    assert "Example 2 of 3" in output and output.count("| ne") == 1 and "Select leaves out 1 of 3" in output
    assert main(["preview", "tiny.yaml", lines, "data.sequence_length=8", held_out(*texts(D)), EXACT]) == 0
    assert "LEARNT | ne<|end|>two<|end|>\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["select.by_value.near_duplicates=0"], "Did you mean 'near_duplicate'"),
        (["select.by_value.seqlen=[9, 1]"], "In the select section: by_value for 'seqlen'"),
        (["select.by_value.seqlen=1"], "leaves out 1 of 1 documents (1 for seqlen). What is left of text.txt fills no"),
        (["select.weights.exact_duplicate=-1"], "In the select section: Select gives sample 0 the weight inf"),
        (["select.by_value.loss=1"], "needs model.pretrained"),
        (["select.by_value.loss=1", *DPO], "A pair has no one loss"),
    ],
)
def test_a_mistake_is_named(speed_run, overrides, message):
    status, _, error = speed_run(*overrides)
    assert status == 2 and message in error
