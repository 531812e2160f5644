"""Runs each page's unmarked Python, in order, among the names that a reader's own code would have."""

from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from support.pages import HAS_COMPOSER, PAGES, examples, fragments, needs_composer
from support.ranks import on_ranks
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import speed_strategy
from speed_strategy import SpeedStrategy


class Trainer(lightning.Trainer):
    def __init__(self, **options):
        super().__init__(**options | {"accelerator": "cpu", "devices": 1, "max_steps": 2, "logger": False})


class Language(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(texts(), collate_fn=pad)


class WithoutOptimizer(Language):
    configure_optimizers = lightning.LightningModule.configure_optimizers


def texts():
    return [{"input_ids": torch.arange(4 + index % 37)} for index in range(200)]


def pad(samples):
    tokens = [sample["input_ids"] for sample in samples]
    return {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(tokens, True, -100)}


def setting(page):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    config, tokens = LlamaConfig(vocab_size=61, **sizes), torch.arange(24).view(2, 12)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained("saved")
    outputs = model(tokens, labels=tokens, output_hidden_states=True)
    lightning.Trainer = Trainer
    names = {
        "torch": torch, "nn": nn, "lightning": lightning, "speed_strategy": speed_strategy, "Trainer": Trainer,
        "Fabric": partial(lightning.Fabric, accelerator="cpu", devices=1), "SpeedStrategy": SpeedStrategy,
        "DataLoader": DataLoader, "AutoModelForCausalLM": AutoModelForCausalLM, "config": config, "folder": "saved",
        "model": model, "optimizer": torch.optim.AdamW(model.parameters()), "prompt": tokens, "labels": tokens,
        "loss": outputs.loss, "logits": outputs.logits, "hidden": outputs.hidden_states[-1], "pad": pad,
        "dataset": texts(), "images": TensorDataset(torch.rand(9, 3, 4, 4), torch.arange(9)),
    }  # fmt: skip
    names["module"] = Language(model)
    for file, _, _, text in examples(page):
        if file:
            Path(file).write_text(text, encoding="utf-8")
    if page == "docs/guides/checkpoints.md":
        names |= {"model": names["module"], "path": "start.ckpt", "trainer": Trainer(strategy="speed")}
        first = Trainer(strategy="speed")
        first.fit(names["model"])
        first.save_checkpoint("start.ckpt")
    if page == "docs/guides/deepspeed.md":
        names["module"] = WithoutOptimizer(model)
        strategy = speed_strategy.fabric.SpeedStrategy(config={"optimizer": {"type": "AdamW"}})
        names["fabric"] = names["Fabric"](strategy=strategy)
        names["fabric"].launch()
    return names


def for_composer(names):
    import composer
    from composer.algorithms import GradientClipping
    from composer.models import HuggingFaceModel
    from composer.optim import DecoupledAdamW
    from support.composing import Task  # noqa: F401  (It makes a Trainer start quickly.)

    from speed_strategy.composer import Speed

    model = HuggingFaceModel(names["AutoModelForCausalLM"].from_config(names["config"]))
    offered = (GradientClipping, HuggingFaceModel, DecoupledAdamW, Speed, composer)
    loader = DataLoader(texts(), collate_fn=pad)
    return {each.__name__: each for each in offered} | {"model": model, "loader": loader, "Trainer": composer.Trainer}


@pytest.mark.parametrize("page", [name for name in sorted(PAGES) if fragments(name)])
def test_fragments_run(page):
    def run():
        names = setting(page)
        for text in fragments(page):
            if not needs_composer(text):
                exec(text, names)
            elif HAS_COMPOSER:
                exec(text, names | for_composer(names))

    on_ranks(1, run)
