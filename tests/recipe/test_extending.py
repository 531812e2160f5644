import re
from pathlib import Path

import pytest

from speed_strategy.recipe.config.builtin import find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.errors import RecipeError


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def test_sections_merge_by_key_and_other_values_are_replaced(recipe_file):
    text = """\
extends: curriculum
model: {config: {hidden_size: 48}}
sequence_length_warmup: {schedule: {start: 8, end: 64, steps: 10}}
token_dropping: null
optimizer: null
trainer: {max_steps: 7}
"""
    recipe = load_recipe(write("mine.yaml", text), ["trainer.max_steps=9"])
    base = load_recipe(find_recipe("curriculum"))
    assert recipe.model.config == base.model.config | {"hidden_size": 48}
    assert recipe.sequence_length_warmup == {"schedule": {"start": 8, "end": 64, "steps": 10}}
    assert (recipe.token_dropping, recipe.curriculum, recipe.optimizer.lr) == ({}, base.curriculum, 3e-4)
    assert (recipe.trainer.max_steps, recipe.trainer.validate_every_n_steps) == (9, 100)


def test_each_path_is_relative_to_the_file_that_gives_it(recipe_file):
    write("a b/middle.yaml", "extends: ../tiny.yaml\ndata: {validation_path: [one.txt, two 2.txt]}")
    recipe = load_recipe(write("a b/c/last.yaml", "extends: ../middle.yaml\noutput_dir: out"))
    assert Path(recipe.data.path).samefile("text.txt")
    found = [Path(path).resolve() for path in (*recipe.data.validation_path, recipe.output_dir)]
    assert found == [Path(path).resolve() for path in ("a b/one.txt", "a b/two 2.txt", "a b/c/out")]


def test_a_file_may_extend_the_builtin_recipe_of_its_own_name(recipe_file):
    assert load_recipe(write("quickstart.yaml", "extends: quickstart\nseed: 5")).seed == 5


def test_alias_shared_by_two_sections_is_not_changed_through_one(recipe_file):
    text = "extends: tiny.yaml\ntoken_dropping: &s {schedule: {values: [4, 8], until: [2]}}\nsequence_length_warmup: *s"
    recipe = load_recipe(write("mine.yaml", text), ["token_dropping.schedule.until=[3]"])
    assert (recipe.token_dropping["schedule"]["until"], recipe.sequence_length_warmup["schedule"]["until"]) == (
        [3],
        [2],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: a.yaml", "extends itself: a.yaml extends a.yaml"),
        ("extends: sub/b.yaml", "A recipe extends itself"),
        ("extends: quikstart", "Did you mean 'quickstart'"),
        ("extends: [tiny.yaml]", "In a.yaml, extends must be one recipe's name or path"),
        ("extend: tiny.yaml", "Did you mean 'extends'"),
        ("extends: misspelt.yaml", "misspelt.yaml, line 4: Unknown key 'data.pth'. Did you mean 'data.path'"),
        ("extends: broken.yaml", "broken.yaml, line 2: invalid YAML"),
    ],
)
def test_bad_extends_is_named(recipe_file, text, message):
    write("sub/b.yaml", "extends: ../a.yaml")
    write("misspelt.yaml", "seed: 1\ndata:\n  batch_size: 1\n  pth: x")
    write("broken.yaml", "seed: 1\n seed: 2")
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(write("a.yaml", text))


def test_chain_may_have_16_files(recipe_file):
    for number in range(2, 18):
        write(f"{number}.yaml", f"extends: {'tiny' if number == 2 else number - 1}.yaml")
    assert load_recipe(Path("16.yaml")) == load_recipe(recipe_file)
    with pytest.raises(RecipeError, match="more than 16 recipes"):
        load_recipe(Path("17.yaml"))
