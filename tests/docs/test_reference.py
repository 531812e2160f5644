"""The reference's tables list exactly what the code takes."""

import re
from dataclasses import fields, is_dataclass

from support.pages import PAGES

import speed_strategy
from speed_strategy.config import SpeedConfig
from speed_strategy.recipe.config.schema import KEY_TYPES


def listed(page, heading):
    """The names in the first column of the table under a heading."""
    section = PAGES[page].read_text(encoding="utf-8").partition(f"{heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
    return sorted(re.findall(r"`(.*?)`", "".join(cells)))


def test_options_table_lists_exactly_the_options():
    options = {field.name for field in fields(SpeedConfig)}
    for strategy in (speed_strategy.SpeedStrategy, speed_strategy.fabric.SpeedStrategy):
        options |= strategy.__init__.__kwdefaults__.keys()
    assert listed("docs/reference/options.md", "# Options") == sorted(options)


def test_keys_table_lists_exactly_the_recipe_keys():
    keys = [key for key, kind in KEY_TYPES.items() if not is_dataclass(kind)]
    assert listed("docs/reference/recipes.md", "## Keys") == sorted(keys)
