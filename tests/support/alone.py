"""The oracle of a recipe's losses: transformers on each example alone, with a token for each byte."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from support.runs import rows
from support.tiny_models import tiny_model

END = 256
# With their end tokens, they fill two sequences of 64 tokens, or six rows of 21.
UNEVEN = [
    {"prompt": prompt, "response": response}
    for prompt, response in [
        ("Is it?", " It is, I say."), ("And what is 2 + 2?", "4"), ("Go", " on, and on"),
        ("Name a colour:", " red"), ("Hi", "!"), ("Count:", " 1, 2, 3, 4"),
    ]
]  # fmt: skip
ANSWERED = [pair["prompt"] + pair["response"] for pair in UNEVEN]


def save_base(family, folder="base", **options):
    """A tiny model, whose weights are large enough for each token to matter to the next."""
    model = tiny_model(family, **options)
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.1)
    model.save_pretrained(folder)
    return model


def one_step_on(examples):
    """Overrides for one step of plain SGD from `base`, which is then validated on the same examples."""
    for name in ("train", "held"):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, examples)), encoding="utf-8")
    return [
        "model.config=null", "model.pretrained=base", "data.tokenizer=builtin:bytes", "data.path=train.jsonl",
        "data.validation_path=held.jsonl", "data.sequence_length=64", "data.batch_size=2", "trainer.max_steps=1",
        "optimizer={name: sgd, lr: 1, momentum: 0, weight_decay: 0}", "trainer.gradient_clip_val=0",
        "scheduler={name: constant, warmup_fraction: 0}", "sample.max_new_tokens=0",
    ]  # fmt: skip


@pytest.fixture
def run_step(speed_run):
    """Runs that step, which must succeed, and gives what it printed."""

    def run(examples, *overrides):
        status, output, error = speed_run(*one_step_on(examples), *overrides)
        assert status == 0, error
        return output

    return run


def mean_loss(model, examples, length=None):
    """Over all the learnt tokens among each example's first `length`."""
    losses = []
    for example in examples:
        prompt = example.get("prompt", "")
        ids = torch.tensor([*(prompt + example.get("response", example.get("text"))).encode(), END])[:length]
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[max(len(prompt) - 1, 0) :])
    return torch.cat(losses).mean()


def balancing_loss(model, texts):
    """What a mixture of experts adds to its loss on one padded batch, if it is asked for its router's logits."""
    if "output_router_logits" not in model.config.get_text_config():
        return torch.zeros(())
    rows = [torch.tensor([*text.encode(), END]) for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=7)
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": (ids != 7).long(), "use_cache": False}
    with patch.object(model, "_loss_function", lambda *args, **kwargs: torch.zeros(()), create=True):
        return model(**inputs, output_router_logits=True).loss


def assert_step_follows(run, model, loss):
    """The run has reported `loss`, and its weights have moved from the model's by that loss's gradient."""
    model.zero_grad()
    loss.backward()
    state = torch.load(f"runs/{run}/last.ckpt", weights_only=False)
    trained = state["state_dict"] if "state_dict" in state else state["state"]["model"]
    expected = {name: param.detach() - param.grad for name, param in model.named_parameters()}
    torch.testing.assert_close({name: trained[f"model.{name}"] for name in expected}, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(rows(run)[1]["loss"], loss.item(), atol=2e-5, rtol=0)
