"""Fine-tunes SmolLM2-135M-Instruct with a recipe and with TRL on the same batches, for losses, time and memory.

The task is to describe a function of Python's library, and the rejected answer describes another one. CORPUS is
Python's documentation, as JSON lines with a "text" field. Each contender has its own process, with all cores, in fp32.
Its time is that of the steps after the first, and its memory is the peak until the last step's end. It needs trl.
"""

import argparse
import contextlib
import csv
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FUNCTION = re.compile(r"^\.\. function:: (.{5,60})\n\n((?:   [^.\s].*\n|\n){2,12})", re.MULTILINE)
LENGTH, LORA = 1024, {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# The built-in recipe, the examples or pairs in a step, the learning rate, and whether it trains adapters.
TASKS = {
    "sft": ("finetune", 8, 2e-5, False),
    "sft-lora": ("finetune", 8, 2e-4, True),
    "dpo": ("dpo", 4, 1e-6, False),
    "dpo-lora": ("dpo", 4, 1e-5, True),
}
# TRL checkpoints activations unless it is told not to.
CONTENDERS = ("trl", "trl-unchecked", "speed", "speed-unchecked", "speed-padded")


def records(corpus, task, count):
    from speed_strategy.recipe.data.json_records import read_lines

    found = [match for line in read_lines(corpus, "CORPUS") for match in FUNCTION.findall(line.fields["text"])]
    found = random.Random(0).sample([(name, " ".join(text.split())) for name, text in found if text.strip()], count + 1)
    for (name, text), (_, other) in itertools.pairwise(found):
        answers = {"chosen": text, "rejected": other} if task.startswith("dpo") else {"completion": text}
        messages = {key: [{"role": "assistant", "content": answer}] for key, answer in answers.items()}
        yield {"prompt": [{"role": "user", "content": f"What does {name} do?"}], **messages}


def run_speed(task, contender, folder):
    from speed_strategy.cli.main import main as speed

    recipe, batch_size, lr, adapts = TASKS[task]
    settings = {
        "model": json.dumps({"pretrained": MODEL, "lora": LORA | {"trainable_token_indices": []} if adapts else None}),
        "data.path": folder / "train.jsonl",
        "data.validation_path": folder / "held-out.jsonl",
        "data.sequence_length": LENGTH,
        "data.batch_size": batch_size,
        "data.packing": False,
        "data.padding_free": contender != "speed-padded",
        "optimizer.lr": lr,
        "scheduler": "{name: linear, warmup_fraction: 0, final_lr_fraction: 0}",
        "trainer": "{max_epochs: 1, devices: 1, accelerator: cpu, precision: 32-true, log_every_n_steps: 1}",
        "speed.activation_checkpointing": contender != "speed-unchecked",
        "sample.max_new_tokens": 0,
        "output_dir": folder / contender,
    }
    assert speed(["run", recipe, *(f"{key}={value}" for key, value in settings.items())]) == 0
    with (folder / contender / f"{recipe}-001" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))[1:]
    losses, seconds = [float(row["loss"]) for row in rows], [float(row["step_ms"]) / 1000 for row in rows]
    return losses, seconds, float(rows[-1]["peak_memory_gib"])


def run_trl(task, contender, folder):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from speed_strategy.monitor.meter import peak_memory

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.start = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            seconds.append(time.perf_counter() - self.start)

    recipe, batch_size, lr, adapts = TASKS[task]
    seconds, lines = [], (folder / "train.jsonl").read_text().splitlines()
    # The order of a recipe's first epoch.
    order = np.random.default_rng([0, 0]).permutation(len(lines))
    kinds = (trl.DPOTrainer, trl.DPOConfig) if recipe == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    options = kinds[1](
        output_dir=str(folder / contender),
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        num_train_epochs=1,
        max_length=LENGTH,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **({"gradient_checkpointing": False} if contender == "trl-unchecked" else {}),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if adapts:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
    data = datasets.Dataset.from_list([json.loads(lines[index]) for index in order])
    trainer = kinds[0](model=model, args=options, train_dataset=data, callbacks=[Watch()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, seconds, peak_memory(torch.device("cpu")) / 2**30


def compare(arguments, task):
    with tempfile.TemporaryDirectory() as name:
        held_out, *train = map(json.dumps, records(arguments.corpus, task, arguments.steps * TASKS[task][1] + 1))
        Path(name, "train.jsonl").write_text("\n".join(train))
        Path(name, "held-out.jsonl").write_text(held_out)
        first = None
        for contender in arguments.contenders:
            command = [sys.executable, __file__, name, "--tasks", task, "--alone", contender]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            losses, seconds, memory = json.loads(done.stdout)
            step = statistics.mean(seconds[1:])
            first = first or (losses, step, memory)
            gap = max(abs(ours - theirs) for ours, theirs in zip(losses, first[0], strict=True))
            cells = [task, contender, f"{losses[0]:.5f}", f"{losses[-1]:.5f}", f"{gap:.1e}", f"{step:.2f}"]
            cells += [f"{first[1] / step:.2f}x", f"{memory:.2f}", f"{memory / first[2]:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        with contextlib.redirect_stdout(sys.stderr):
            run = run_trl if arguments.alone.startswith("trl") else run_speed
            result = run(arguments.tasks[0], arguments.alone, arguments.corpus)
        print(json.dumps(result))
        return
    print("| Task | Contender | First loss | Last loss | Largest gap | s a step | Speed | Peak GiB | Memory |")
    for task in arguments.tasks:
        compare(arguments, task)


if __name__ == "__main__":
    main()
