"""Train one small Llama on a corpus's bytes with torch's AdamW and with 8-bit moments, and compare validation losses.

python benchmarks/optimizer_8bit.py CORPUS [--steps 1500] [--beta2 0.999] [--seed 0] [--device cuda]

CORPUS is JSON lines with a "text" field, and may be gzipped. Every twentieth document is held out.
"""

import argparse
import gzip
import json
import os
import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from speed_strategy.ops import FusedAdamW8bit

BATCH, LENGTH, VALIDATION_WINDOWS = 8, 128, 1024
TARGET = 0.01


def read_corpus(path: Path) -> tuple[Tensor, Tensor]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        documents = [json.loads(line)["text"] for line in lines if line.strip()]
    parts = ("\n".join(text for i, text in enumerate(documents) if (i % 20 == 0) == held) for held in (False, True))
    train, validation = (bytearray(part.encode()) for part in parts)
    if min(len(train), len(validation)) <= LENGTH:
        raise ValueError("it has too little text")
    return torch.frombuffer(train, dtype=torch.uint8), torch.frombuffer(validation, dtype=torch.uint8)


def loss_on(model: LlamaForCausalLM, text: Tensor, starts: Tensor) -> Tensor:
    tokens = text[starts[:, None] + torch.arange(LENGTH)].to(model.device, torch.long)
    return model(tokens, labels=tokens).loss


def run(kind: type, train: Tensor, validation: Tensor, arguments: argparse.Namespace) -> tuple[float, float]:
    """The final validation loss, and the bytes of state for each parameter. The seed fixes weights and batches."""
    torch.manual_seed(arguments.seed)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=352, num_hidden_layers=3, num_attention_heads=4,
        use_cache=False,
    )  # fmt: skip
    model = LlamaForCausalLM(config).to(arguments.device)
    optimizer = kind(model.parameters(), lr=2e-3, betas=(0.9, arguments.beta2), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, arguments.steps, pct_start=0.1, cycle_momentum=False
    )
    for starts in torch.randint(len(train) - LENGTH, (arguments.steps, BATCH)):
        loss_on(model, train, starts).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    windows = torch.linspace(0, len(validation) - LENGTH - 1, VALIDATION_WINDOWS).long().split(32)
    with torch.no_grad():
        loss = sum(loss_on(model, validation, starts).item() for starts in windows) / len(windows)
    state = sum(value.nbytes for each in optimizer.state.values() for value in each.values())
    return loss, state / model.num_parameters()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--beta2", type=float, default=0.999)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.steps < 20:
        parser.error("--steps must be at least 20")
    try:
        texts = read_corpus(arguments.corpus)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f'{arguments.corpus} is no corpus of JSON lines with a "text" field: {error}')
    os.environ["SPEED_REQUIRE_NATIVE"] = "1"

    losses = []
    for kind in torch.optim.AdamW, FusedAdamW8bit:
        loss, state = run(kind, *texts, arguments)
        losses.append(loss)
        print(f"{kind.__name__:<16}validation loss {loss:.4f}, {state:.3f} bytes of state a parameter", flush=True)
    excess = losses[1] / losses[0] - 1
    print(f"8 bits: {excess:+.2%} (target: at most {TARGET:+.0%}, {'met' if excess <= TARGET else 'MISSED'})")
    return int(excess > TARGET)


if __name__ == "__main__":
    sys.exit(main())
