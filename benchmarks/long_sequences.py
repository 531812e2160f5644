"""Finds the longest sequence that a LoRA step fits in memory, beside transformers and peft with their checkpointing.

`gpu` is Llama 3.1 8B in bf16, with torch's own allocator on a simulated GPU of 80 GiB whose kernels do nothing. It
needs what tests/gpu/simulate.py does. `cpu` really trains a Llama of the same proportions but fewer layers, under
a limit on the process's memory, and compares the losses. Each trial is two Lightning steps in a new process.
"""

import argparse
import ctypes
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

TESTS = Path(__file__).resolve().parents[1] / "tests"
SIZES = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")
MODELS = {"gpu": (4096, 14336, 128256, 32, 8), "cpu": (256, 896, 8016, 4, 1)}
CONTENDERS = {
    "stock": None,
    "checkpointing": {},
    "tiles": {"tile_mlps": True},
    "offload": {"offload_activations": True},
    "both": {"tile_mlps": True, "offload_activations": True},
}


class Trial(NamedTuple):
    losses: list[float]
    peak: int


def build(options: argparse.Namespace, in_fp32: bool) -> Any:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes: dict[str, Any] = dict(zip(SIZES, MODELS[options.device], strict=True))
    config = LlamaConfig(**sizes, num_hidden_layers=options.layers, use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda" if options.device == "gpu" else "cpu"):
        dtype = torch.float32 if in_fp32 else torch.bfloat16
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
        rank = config.hidden_size // 128
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


def train(contender: str, length: int, limit: int | None, options: argparse.Namespace, pipe: Connection) -> None:
    """It exits after the last step, since ending a fit would copy the simulated GPU's weights to the host."""
    import lightning.pytorch as pl
    import psutil
    import torch

    from speed_strategy import SpeedStrategy

    on_gpu, losses = options.device == "gpu", []

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = build(options, options.fp32 and contender != "stock")

        def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens, labels=tokens).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], 1e-2, eps=1e-4)

    class Watch(pl.Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
            losses.append(outputs["loss"].item())
            if index == 0 and not on_gpu and limit is not None:
                used = psutil.Process().memory_info().data
                resource.setrlimit(resource.RLIMIT_DATA, (used + limit, resource.RLIM_INFINITY))
            if index == 2:
                pipe.send(Trial(losses, torch.cuda.max_memory_allocated() if on_gpu else 0))
                os._exit(0)

        def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
            if isinstance(error, MemoryError) or any(
                sign in str(error) for sign in ("out of memory", "allocate memory", "bad_alloc")
            ):
                pipe.send(None)
            else:
                traceback.print_exception(error)
            os._exit(0)

    task, strategy = Task(), "auto"
    if (ours := CONTENDERS[contender]) is None:
        task.model.gradient_checkpointing_enable()
    else:
        # As many tiles as True makes of the large model's sequences.
        ours = ours | ({"tile_mlps": -(-length // 16)} if "tile_mlps" in ours and not on_gpu else {})
        ours |= {"nvme_path": tempfile.gettempdir()} if "offload_activations" in ours and not on_gpu else {}
        # No simulated kernel writes the flag that says whether a step was skipped.
        strategy = SpeedStrategy(activation_checkpointing=True, max_skipped_steps=10**9, **ours)
    # A short step comes first, so that libraries have loaded and started their threads before the limit is set.
    generator, classes = torch.Generator().manual_seed(0), MODELS[options.device][2]
    batches = [torch.randint(classes, (1, size), generator=generator) for size in (16, length, length)]
    pl.Trainer(
        accelerator=options.device,
        devices=1,
        strategy=strategy,
        precision="bf16-mixed",
        max_epochs=1,
        barebones=True,
        callbacks=[Watch()],
    ).fit(task.train(), torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]


def attempt(contender: str, length: int, limit: int | None, options: argparse.Namespace) -> Trial | None:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=train, args=(contender, length, limit, options, theirs)
    )
    process.start()
    theirs.close()
    try:
        trial = ours.recv()
    except EOFError:
        sys.exit(f"{contender} has failed at {length:,} tokens, and not for lack of memory.")
    process.join()
    fits = "out of memory" if trial is None else f"fits in {trial.peak / 2**30:.1f} GiB" if trial.peak else "fits"
    print(f"{contender}, {length:,} tokens: {fits}", file=sys.stderr, flush=True)
    return trial


def longest(contender: str, guess: int, options: argparse.Namespace) -> tuple[int, Trial]:
    """Moves the guess by a quarter at a time, and then bisects."""
    fits, fails, length = None, None, guess
    while fits is None or fails is None or fails > (1 + options.within) * fits[0]:
        if (trial := attempt(contender, length, options.limit * 2**20, options)) is None:
            fails = length
        else:
            fits = length, trial
        length = length * 4 // 5 if fits is None else length * 5 // 4 if fails is None else (fits[0] + fails) // 2
        if length < 64:
            sys.exit(f"Nothing fits for {contender}. Raise --limit.")
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=[*CONTENDERS][1:], default=[*CONTENDERS][1:])
    parser.add_argument("--layers", type=int, help="32 on the GPU, and 4 on the CPU")
    parser.add_argument("--fp32", action="store_true", help="load our model in fp32, as recipes do")
    parser.add_argument("--limit", type=int, default=128, help="MiB on the CPU, beyond what a step of 16 tokens leaves")
    parser.add_argument("--within", type=float, default=0.04, help="how closely to bisect")
    options = parser.parse_args()
    options.layers = options.layers or (32 if options.device == "gpu" else 4)
    if options.device == "gpu" and "SPEED_SIMULATOR_DEVICES" not in os.environ:
        os.execv(sys.executable, [sys.executable, str(TESTS / "gpu" / "simulate.py"), "--no-kernels", *sys.argv])
    prepare(options)
    stock, theirs = longest("stock", 32768 if options.device == "gpu" else 1024, options)
    print(f"| Contender | Tokens | Ratio |\n|---|---|---|\n| stock | {stock:,} | |", flush=True)
    for contender in options.contenders:
        length, _ = longest(contender, stock * (12 if contender == "both" else 4), options)
        print(f"| {contender} | {length:,} | {length / stock:.1f} |", flush=True)
    if options.device == "cpu" and (ours := attempt(options.contenders[-1], stock, None, options)):
        print(f"Losses at {stock:,} tokens: {ours.losses[1:]}, and stock's are {theirs.losses[1:]}.")


def prepare(options: argparse.Namespace) -> None:
    """Import once what every trial needs."""
    import lightning.pytorch  # noqa: F401
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM, masking_utils  # noqa: F401

    from speed_strategy import SpeedStrategy  # noqa: F401
    from speed_strategy.zero.params import frozen

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.device == "cpu":
        # At this scale, the holes in malloc's heap would decide. M_MMAP_THRESHOLD has it map each tensor instead.
        ctypes.CDLL(None).mallopt(-3, 2**16)
    else:
        # This asks the GPU whether a row holds several documents. None does, but the answer is never computed.
        masking_utils.find_packed_sequence_indices = lambda position_ids: None  # type: ignore[assignment]
        # Nor is this one. Llama's published weights have 16 bits, so the host needs no exact copy of them.
        frozen._same_bits = lambda narrow, exact: True


if __name__ == "__main__":
    main()
