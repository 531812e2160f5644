"""Fine-tunes SmolLM2-135M from a built-in recipe, and has transformers alone score it before and after.

The task is to describe a function of Python's library, given its signature. CORPUS is Python's documentation, as JSON
lines with a "text" field. Every fifth page is held out.
"""

import argparse
import contextlib
import io
import json
import math
import random
import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from speed_strategy.cli.main import main as speed
from speed_strategy.recipe.data.json_records import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
FUNCTION = re.compile(r"^\.\. function:: (.{5,60})\n\n   ([A-Z][^.:]{20,160}\.)\s", re.MULTILINE)


def pairs_in(pages):
    found = [match for page in pages for match in FUNCTION.findall(page)]
    pairs = [{"prompt": f"What does {name} do?\n", "response": " ".join(text.split())} for name, text in found]
    random.Random(0).shuffle(pairs)
    return pairs


@torch.no_grad()
def answer_loss(folder, pairs):
    """The mean over the tokens of the responses and their end tokens, one example at a time."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, losses = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for pair in pairs:
        prompt = tokenizer.encode(pair["prompt"])
        ids = torch.tensor([*prompt, *tokenizer.encode(pair["response"]), tokenizer.eos_token_id])
        logits = model(ids[None, :-1]).logits[0, len(prompt) - 1 :]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()


def fine_tune(recipe, steps, folder):
    """The validation loss that the run reports."""
    overrides = [f"model.pretrained={MODEL}", f"output_dir={folder}", "sample.max_new_tokens=0"]
    overrides += [f"data.path={folder / 'train.jsonl'}", f"data.validation_path={folder / 'held-out.jsonl'}"]
    overrides += ["data.sequence_length=256", "data.batch_size=1", "trainer.accumulate_grad_batches=1"]
    overrides += [f"trainer.max_steps={steps}", "trainer.devices=1", "trainer.precision=32-true"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = speed(["run", recipe, *overrides])
    print(output.getvalue())
    assert status == 0
    return math.log(float(re.search(r"Validation perplexity: (\S+)", output.getvalue())[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--recipes", nargs="+", default=["finetune", "lora"])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    pages = [line.fields["text"] for line in read_lines(arguments.corpus, "CORPUS")]
    train, held_out = pairs_in(page for n, page in enumerate(pages) if n % 5), pairs_in(pages[::5])[:40]
    before, rows = answer_loss(MODEL, held_out), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, pairs in (("train.jsonl", train), ("held-out.jsonl", held_out)):
            (folder / file).write_text("\n".join(map(json.dumps, pairs)))
        for recipe in arguments.recipes:
            reported = fine_tune(recipe, arguments.steps, folder)
            losses = [before, reported]
            for options in (["--dtype=fp32"], []):
                export = folder / "export" / f"{recipe}-{len(options)}"
                assert speed(["export", str(folder / f"{recipe}-001"), str(export), *options]) == 0
                losses.append(answer_loss(export, held_out))
            rows.append(f"| {recipe} | {' | '.join(f'{loss:.3f}' for loss in losses)} |")
    print("| Recipe | Before | As the run reports it | Export in fp32 | Export in the base's dtype |", *rows, sep="\n")


if __name__ == "__main__":
    main()
