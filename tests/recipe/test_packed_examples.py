"""Examples and documents in best-fit sequences. The oracle is transformers on each alone."""

import json
import os
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.alone import END, UNEVEN, assert_step_follows, mean_loss, one_step_on, save_base
from support.gpus import needs_gpu, on_gpus
from support.recipes import PAIRS, sequences_of, with_lines
from support.runs import checkpoint, interrupted_at, rows

from speed_strategy.cli.main import main
from speed_strategy.data.packing import transformers_models
from speed_strategy.ops.products import documents
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data import loader, sequences
from speed_strategy.recipe.data.loader import TrainingData
from speed_strategy.recipe.data.packing import join_examples, join_in_order

APART = "data.separate_documents=true"
DOCUMENTS = [{"text": pair["prompt"] + pair["response"]} for pair in UNEVEN]


def examples_in(row):
    starts = (row["position_ids"] == 0).nonzero()[1:, 0].tolist()
    return [tuple(ids.tolist()) for ids in row["input_ids"].tensor_split(starts)]


def chats(count, name="q"):
    sizes = np.random.default_rng(0).integers(1, 50, (count, 2))
    return [{"prompt": f"{name}{n}" + "p" * p, "response": "r" * r} for n, (p, r) in enumerate(sizes)]


def test_sequences_are_full_have_each_example_once_and_start_with_any_of_theirs(recipe_file):
    train = sequences_of(load_recipe(recipe_file, [with_lines(*chats(600)), "data.sequence_length=128"])).train
    packed = [examples_in(row) for row in train]
    assert sorted(ids for row in packed for ids in row) == sorted(
        tuple(row["input_ids"].tolist()) for row in train.unpacked()
    )
    assert train.sequence_lengths().max() <= 128 and train.count_tokens() > 0.98 * 128 * len(train)
    longest_first = [len(first) > len(second) for first, second in (row for row in packed if len(row) == 2)]
    assert 0.35 < np.mean(longest_first) < 0.65


def test_a_weighted_source_keeps_its_share_and_its_repeats_share_no_sequence(recipe_file):
    with_lines(*chats(600))
    Path("few.jsonl").write_text("\n".join(json.dumps({"prompt": f"w{n}" * n, "response": "!"}) for n in range(1, 12)))
    paths = "data.path=[{path: lines.jsonl, weight: 54}, {path: few.jsonl, weight: 5}]"
    packed = [
        examples_in(row) for row in sequences_of(load_recipe(recipe_file, [paths, "data.sequence_length=128"])).train
    ]
    assert Counter(chr(ids[0]) for row in packed for ids in row) == {"q": 540, "w": 50}
    assert all(len(set(row)) == len(row) for row in packed)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ["speed.activation_checkpointing=true"]),
        ("bloom", ["data.batch_size=4"]),
        pytest.param("gpt2", ["trainer.strategy=ddp", "model.attn_implementation=eager"], marks=pytest.mark.slow),
    ],
)
def test_each_document_has_the_loss_that_it_has_alone(run_step, family, overrides):
    base = save_base(family)
    assert ("Batching examples by length" in run_step(DOCUMENTS, APART, *overrides)) == (family == "bloom")
    assert rows("tiny-001")[0]["validation_loss"] == pytest.approx(mean_loss(base, DOCUMENTS).item(), abs=2e-5)
    assert_step_follows("tiny-001", base, mean_loss(base, DOCUMENTS))


def test_a_long_document_is_cut_into_pieces_and_eval_scores_the_same(run_step, capsys):
    base, text = save_base("llama"), "0123456789" * 8
    run_step([{"text": text}, *DOCUMENTS[:2]], APART, "optimizer.lr=1e-30")
    ids = [*text.encode(), END]
    pieces = [ids[:64], ids[64:], *([*each["text"].encode(), END] for each in DOCUMENTS[:2])]
    losses = [base(each := torch.tensor([piece]), labels=each).loss.item() for piece in pieces]
    expected = np.average(losses, weights=[len(piece) - 1 for piece in pieces])
    assert rows("tiny-001")[1]["loss"] == pytest.approx(expected, abs=2e-5)
    assert main(["eval", "runs/tiny-001"]) == 0 and f"Loss: {expected:.4f}" in capsys.readouterr().out


def test_packed_sequences_get_attention_without_a_mask(run_step, monkeypatch):
    save_base("llama")
    save_base("llama", folder="teacher")
    calls, attention = Counter(), transformers_models.attention

    def counting(query, *args, **options):
        calls[query.dtype, query.requires_grad] += 1
        return attention(query, *args, **options)

    monkeypatch.setattr(transformers_models, "attention", counting)
    run_step(UNEVEN, "objective={name: distill, teacher: teacher}")
    # Two blocks: the student's step, the teacher's, and both models' two validations.
    assert (calls[torch.float32, True], calls[torch.float32, False]) == (2, 10)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("speed", "join"),
    [
        ("{}", join_examples),
        ("{}", join_in_order),
        pytest.param("{cuda_graphs: true}", join_examples, marks=pytest.mark.slow),
    ],
)
def test_on_a_gpu_the_positions_stay_on_the_host_and_the_kernel_gets_the_edges(recipe_file, tmp_path, speed, join):
    base, command = save_base("llama"), ["run", "tiny.yaml", *one_step_on(DOCUMENTS), APART, f"speed={speed}"]

    def train():
        os.chdir(tmp_path)
        with (
            patch.object(sequences, "join_examples", join),
            patch.object(documents, "_by_token", wraps=documents._by_token) as kernel,
            patch.object(transformers_models, "_documents_of", wraps=transformers_models._documents_of) as find,
        ):
            assert main([*command, "trainer.accelerator=cuda"]) == 0
        assert kernel.called and all(call.args[0].is_cpu for call in find.call_args_list)

    on_gpus("one", train)
    assert rows("tiny-001")[1]["loss"] == pytest.approx(mean_loss(base, DOCUMENTS).item(), abs=2e-5)


def test_a_reshaping_warm_up_starts_each_piece_of_a_document_at_position_0(recipe_file):
    warmup = "sequence_length_warmup={schedule: {values: [8], until: []}, mode: reshape}"
    recipe = load_recipe(recipe_file, [with_lines(*DOCUMENTS), APART, "data.sequence_length=32", warmup])
    for batch in TrainingData(recipe, sequences_of(recipe), None).interval(0, rank=0, world_size=1):
        ids, positions, real = batch["input_ids"], batch["position_ids"], batch["attention_mask"]
        expected = (positions[:, :-1] + 1) * (ids[:, :-1] != END)
        assert not positions[:, 0].any() and torch.equal(positions[:, 1:][real[:, 1:]], expected[real[:, 1:]])


@pytest.mark.parametrize(
    ("length", "epochs"), [("trainer.max_steps=12", 0.5), ("trainer.max_epochs=1", 0.999), ("trainer.max_steps=12", 1)]
)
def test_a_run_that_was_packed_another_way_goes_on_at_the_same_point_of_its_epoch(
    speed_run, monkeypatch, length, epochs
):
    options = [with_lines(*PAIRS), "data.sequence_length=64", length, "trainer.checkpoint_every_n_steps=2"]
    options += ["resume=true", "sample.max_new_tokens=0"]
    size = len(sequences_of(load_recipe(Path("tiny.yaml"), options)).train)
    with interrupted_at(3):
        speed_run(*options)
    stored = checkpoint("tiny-001")
    stored["data_record"]["rows"] = "others"
    torch.save(stored | {"recipe_epochs": epochs, "sequences_seen": 1000}, "runs/tiny-001/last.ckpt")
    starts, batches = [], loader.TrainingBatches
    monkeypatch.setattr(loader, "TrainingBatches", lambda **given: starts.append(given["start"]) or batches(**given))
    status, output, error = speed_run(*options)
    assert status == 0 and "Continuing from step 2" in output, error
    assert starts[0] == {0.5: round(size / 2), 0.999: size - 1, 1: size}[epochs]
    assert ("packed in another way" in output) == (epochs < 1)


def test_a_stored_run_that_was_packed_in_order_goes_on_exactly_through_two_resumes(speed_run):
    options = [with_lines(*PAIRS), "data.sequence_length=64", "trainer.max_epochs=1", "sample.max_new_tokens=0"]
    options += ["data.batch_size=1", "trainer.checkpoint_every_n_steps=2"]
    with patch.object(sequences, "join_examples", join_in_order):
        speed_run(*options, "name=whole")
        with interrupted_at(3):
            speed_run(*options)
    stored = checkpoint("tiny-001")
    del stored["data_record"]["rows"], stored["data_record"]["in_order"]
    torch.save(stored, "runs/tiny-001/last.ckpt")
    with interrupted_at(5):
        speed_run(*options, "resume=true")
    status, output, error = speed_run(*options, "resume=true")
    assert status == 0 and "Continuing from step 4" in output and "another way" not in output, error
    torch.testing.assert_close(*(checkpoint(run)["state_dict"] for run in ("tiny-001", "whole-001")), rtol=0, atol=0)
