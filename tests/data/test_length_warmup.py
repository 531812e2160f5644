from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

from speed_strategy.data.length_warmup import LengthWarmupOptions

TOKENS = torch.arange(1, 15).view(2, 7)
PIECES = torch.tensor([[1, 2, 3], [4, 5, 6], [8, 9, 10], [11, 12, 13]])
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


def shorten(batch, length=3, **options):
    return LengthWarmupOptions(lambda step: length, **options).shorten(batch, 1)


@pytest.mark.parametrize(("mode", "expected"), [("truncate", TOKENS[:, :3]), ("reshape", PIECES)])
@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (lambda x, y: (x, y), tuple),
        (lambda x, y: [x, {"y": y}], lambda batch: (batch[0], batch[1]["y"])),
        (Pair, lambda batch: (batch.x, batch.y)),
        (Frozen, lambda batch: (batch.x, batch.y)),
        (lambda x, y: BatchEncoding({"input_ids": x, "labels": y}), lambda batch: (batch.input_ids, batch.labels)),
    ],
)
def test_inputs_and_targets_are_cut_alike_in_a_new_batch_of_the_same_type(mode, expected, make, parts):
    batch = make(TOKENS, TOKENS + 1)
    short = shorten(batch, mode=mode)
    assert type(short) is type(batch)
    torch.testing.assert_close(parts(short), (expected, expected + 1))
    assert all(part.is_contiguous() for part in parts(short))
    assert parts(batch)[0] is TOKENS


def test_a_batch_that_is_short_enough_is_passed_on():
    assert shorten(TOKENS, 7, mode="reshape") is TOKENS


def test_what_belongs_to_a_whole_sample_goes_with_each_piece():
    image = torch.rand(2, 3, 4)
    batch = {"image": image, "input_ids": TOKENS, "class": torch.tensor([5, 6]), "name": ["a", "b"], "scale": 2.0}
    short = shorten(batch, mode="reshape")
    assert torch.equal(short["input_ids"], PIECES) and torch.equal(short["image"], image[[0, 0, 1, 1]])
    assert (short["class"].tolist(), short["name"], short["scale"]) == ([5, 5, 6, 6], ["a", "a", "b", "b"], 2.0)
    assert shorten(batch)["image"] is image


def test_padding_on_the_left_is_skipped_and_pieces_of_padding_alone_are_dropped():
    tokens = torch.tensor([[0, 0, 0, 0, 1, 2], [0, 3, 4, 5, 6, 7], [8, 9, 0, 0, 0, 0]])
    batch = {"input_ids": tokens, "attention_mask": tokens != 0}
    assert shorten(batch)["input_ids"].tolist() == [[0, 1, 2], [3, 4, 5], [8, 9, 0]]
    assert shorten(batch, mode="reshape")["input_ids"].tolist() == [[0, 1, 2], [0, 3, 4], [5, 6, 7], [8, 9, 0]]


def test_square_masks_and_shared_positions_follow_the_tokens():
    mask, embeddings = torch.rand(2, 1, 7, 7), torch.rand(2, 7, 7)
    batch = {"input_ids": TOKENS, "attention_mask": mask, "position_ids": torch.arange(7)[None], "x": embeddings}
    short = shorten(batch, mode="reshape")
    assert torch.equal(short["attention_mask"][3], mask[1, :, 3:6, 3:6])
    assert torch.equal(short["x"][3], embeddings[1, 3:6])
    assert short["position_ids"].tolist() == [[0, 1, 2], [3, 4, 5]] * 2


def test_keys_say_which_entries_are_sequences():
    one_hot = torch.eye(7)[:2]
    labels, tokens = shorten((one_hot, TOKENS), keys=[1])
    assert labels is one_hot and torch.equal(tokens, TOKENS[:, :3])


@pytest.mark.parametrize("widths", [(5, 7), (7, 5)])
def test_an_entry_that_is_as_long_as_the_tokens_by_chance_needs_keys(widths):
    first, second = ({"input_ids": TOKENS, "labels": TOKENS[:, :width]} for width in widths)
    guessing, told = (LengthWarmupOptions(lambda step: 3, keys=keys) for keys in (None, ["input_ids"]))
    guessing.shorten(first, 1)
    with pytest.raises(ValueError, match="whether to cut the batch's entry 'labels'"):
        guessing.shorten(second, 2)
    assert all(told.shorten(batch, 1)["labels"] is batch["labels"] for batch in (first, second))


def test_batches_may_differ_in_length():
    warmup = LengthWarmupOptions(lambda step: 3)
    for width in (7, 1, 4, 2):
        batch = {"input_ids": TOKENS[:, :width], "mask": torch.ones(2, 4, width, width), "class": torch.eye(2)}
        short, kept = warmup.shorten(batch, 1), min(width, 3)
        assert [value.shape for value in short.values()] == [(2, kept), (2, 4, kept, kept), (2, 2)]


@pytest.mark.parametrize("mode", ["truncate", "reshape"])
def test_the_mask_follows_input_ids_whatever_the_keys(mode):
    batch = {"input_ids": TOKENS, "attention_mask": (TOKENS > 2).long(), "labels": TOKENS}
    short = shorten(batch, mode=mode, keys=["input_ids", "labels"])
    assert torch.equal(short["attention_mask"], (short["input_ids"] > 2).long())


def test_a_language_model_gives_the_kept_tokens_the_logits_that_they_had():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
    batch = {"input_ids": TOKENS, "attention_mask": (TOKENS > 2).long(), "labels": TOKENS}
    whole = model(**batch).logits
    torch.testing.assert_close(model(**shorten(batch)).logits, torch.stack([whole[0, 2:5], whole[1, :3]]))


def test_cutting_off_every_label_is_warned_of():
    with pytest.warns(UserWarning, match="cut off all of a batch's labels"):
        shorten({"input_ids": TOKENS, "labels": TOKENS.masked_fill(TOKENS % 7 != 0, -100)})


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (TOKENS, {"mode": "truncated"}, "truncated.*truncate"),
        (TOKENS, {"length": 0}, "length at step 1 is 0"),
        (TOKENS, {"keys": "input_ids"}, "keys must be a list"),
        (["some", "text"], {}, "finds no sequences in a batch of type list"),
        ({"x": TOKENS}, {"keys": ["y"]}, r"name 'y', which is no tensor of sequences in the batch. Those are: \['x'\]"),
        ({"x": TOKENS, "y": PIECES}, {"keys": ["x", "y"]}, r"'y', whose shape \[4, 3\] doesn't start with"),
        ({"input_ids": TOKENS, "cu_seq_lens_q": torch.tensor([0, 7])}, {}, "flattened into one row"),
    ],
)
def test_bad_input_is_refused(batch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shorten(batch, **options)
