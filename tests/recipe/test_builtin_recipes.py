"""Every recipe that ships, at a reduced size and offline."""

import math
import re

import pytest
from support.recipes import shrunk

from speed_strategy.cli.main import main
from speed_strategy.recipe.config.builtin import builtin_recipes, find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.model.build import build_meta_model


@pytest.mark.parametrize("name", builtin_recipes())
def test_recipe_trains_by_name(speed_run, chat_folder, capsys, name):
    status = main(["run", name, *shrunk(name, chat_folder)])
    output, error = capsys.readouterr()
    assert status == 0, error
    assert math.isfinite(float(re.search(r"step 2/2 +loss +(\S+)", output)[1]))


@pytest.mark.parametrize(
    ("name", "vocab_size", "millions"), [("gpt2-124m", 50304, 124), ("llama-1b", 49152, 1070), ("cpu-bf16", 257, 6)]
)
def test_recipe_has_the_size_that_it_says(name, vocab_size, millions):
    overrides = ["data.path=x", "data.tokenizer=null", f"model.config.vocab_size={vocab_size}"]
    assert round(build_meta_model(load_recipe(find_recipe(name), overrides)).num_parameters() / 1e6) == millions


def test_recipes_are_listed_and_printed(capsys):
    assert main(["recipes"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(builtin_recipes())
    assert main(["recipes", "lora"]) == 0
    assert capsys.readouterr().out == find_recipe("lora").read_text(encoding="utf-8")
    assert main(["recipes", "lorra"]) == 2
    assert "Did you mean 'lora'" in capsys.readouterr().err
