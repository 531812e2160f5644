"""Trains QLoRA adapters for SmolLM2-135M with the `qlora` recipe and with peft on bitsandbytes, for losses and memory.

Both get the same batches, first adapters and NF4 base, and checkpoint their activations. The task and CORPUS are those
of fine_tuning.py. Each contender has its own process, in fp32. Its memory is the peak, less what its imports take.
"""

import argparse
import contextlib
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import bitsandbytes
import numpy as np
import peft
import torch
from fine_tuning import MODEL, pairs_in
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaForCausalLM  # noqa: F401

from speed_strategy.cli.main import main as speed
from speed_strategy.monitor.meter import peak_memory
from speed_strategy.recipe.data.json_records import read_lines
from speed_strategy.recipe.model.quantization.layers import count_weights
from speed_strategy.recipe.run import language_model

LORA, LR, BATCH, CPU = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}, 2e-4, 4, torch.device("cpu")
CONTENDERS = ("peft", "qlora", "lora")


def run_recipe(recipe, folder):
    build, loaded = language_model.build_training_model, []

    def noting(*arguments):
        model = build(*arguments)
        _, count, size = count_weights(model)
        loaded.extend([size / count if count else 4, peak_memory(CPU)])
        return model

    language_model.build_training_model = noting
    settings = {
        "model.pretrained": MODEL,
        "model.lora": json.dumps(LORA | {"trainable_token_indices": []}),
        "data.path": folder / "train.jsonl",
        "data.validation_path": folder / "held-out.jsonl",
        "data.sequence_length": 256,
        "data.batch_size": BATCH,
        "data.packing": False,
        "optimizer.lr": LR,
        "scheduler": "{name: constant, warmup_fraction: 0}",
        "trainer": "{max_epochs: 1, devices: 1, accelerator: cpu, precision: 32-true, peak_flops: 1e12}",
        "sample.max_new_tokens": 0,
        "output_dir": folder,
    }
    assert speed(["run", recipe, *(f"{key}={value}" for key, value in settings.items())]) == 0
    with (folder / f"{recipe}-001" / "metrics.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    return float(first["validation_loss"]), float(last["validation_loss"]), *loaded


def run_peft(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    files = (folder / f"{name}.jsonl" for name in ("train", "held-out"))
    train, held_out = ([*map(json.loads, file.read_text().splitlines())] for file in files)

    def loss_of(pairs):
        prompts = [tokenizer.encode(pair["prompt"]) for pair in pairs]
        answers = [[*tokenizer.encode(pair["response"]), tokenizer.eos_token_id] for pair in pairs]
        ids = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
        labels = [torch.tensor([-100] * len(prompt) + answer) for prompt, answer in zip(prompts, answers, strict=True)]
        ids, labels = (torch.nn.utils.rnn.pad_sequence(rows, True, pad) for rows, pad in ((ids, 0), (labels, -100)))
        return model(input_ids=ids, labels=labels, use_cache=False).loss, sum(map(len, answers))

    @torch.no_grad()
    def validate():
        found = [loss_of(held_out[start : start + BATCH]) for start in range(0, len(held_out), BATCH)]
        return sum(loss.item() * count for loss, count in found) / sum(count for _, count in found)

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=config, dtype="float32", device_map="cpu")
    layers = [layer for layer in model.modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)]
    size = sum(value.nbytes for layer in layers for value in layer.state_dict().values())
    count = sum(layer.in_features * layer.out_features for layer in layers)
    model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM")).train()
    loaded, before = peak_memory(CPU), validate()
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], LR, weight_decay=0)
    # The order of a recipe's first epoch.
    for batch in np.random.default_rng([0, 0]).permutation(len(train)).reshape(-1, BATCH):
        loss_of([train[index] for index in batch])[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return before, validate(), size / count, loaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if name := arguments.alone:
        imports = peak_memory(CPU)
        with contextlib.redirect_stdout(sys.stderr):
            *figures, loaded = run_peft(arguments.corpus) if name == "peft" else run_recipe(name, arguments.corpus)
        print(json.dumps([*figures, loaded - imports, peak_memory(CPU) - imports]))
        return
    pages = [line.fields["text"] for line in read_lines(arguments.corpus, "CORPUS")]
    train = pairs_in(page for number, page in enumerate(pages) if number % 5)[: arguments.steps * BATCH]
    print("| Contender | Loss before | After | Ratio | Bytes a weight | Peak MiB, loading | In all | Ratio |")
    with tempfile.TemporaryDirectory() as folder:
        for file, pairs in (("train.jsonl", train), ("held-out.jsonl", pairs_in(pages[::5])[:24])):
            Path(folder, file).write_text("\n".join(map(json.dumps, pairs)))
        first = None
        for name in arguments.contenders:
            done = subprocess.run([sys.executable, __file__, folder, "--alone", name], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            before, after, size, loading, peak = json.loads(done.stdout)
            first = first or (after, peak)
            cells = [name, f"{before:.4f}", f"{after:.4f}", f"{after / first[0]:.4f}", f"{size:.3f}"]
            cells += [f"{loading / 2**20:.0f}", f"{peak / 2**20:.0f}", f"{peak / first[1]:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
