"""`speed generate`."""

import argparse

import torch

from speed_strategy.cli.common import DTYPES, reporting
from speed_strategy.cli.trained import choose_device, open_trained
from speed_strategy.recipe.text import say


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    device, trained = choose_device(arguments.device), open_trained(arguments)

    from speed_strategy.recipe.model.generate import encode_prompt, end_tokens, generate

    tokenizer, template = trained.tokenizer, trained.template
    prompt = encode_prompt("--prompt", arguments.prompt, template, tokenizer, trained.config)
    ends = end_tokens(trained.settings, template, tokenizer, trained.config)
    model = trained.load(DTYPES[arguments.dtype], device)
    torch.manual_seed(arguments.seed)
    say(generate(model, tokenizer, prompt, ends, arguments.max_new_tokens, arguments.temperature, arguments.top_k))
