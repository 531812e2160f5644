import re
from pathlib import Path

import pytest

from speed_strategy.recipe.config.builtin import builtin_recipes, find_recipe
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.errors import RecipeError

REPOSITORY = Path(__file__).parents[2]


def test_overrides_apply_in_order_and_are_typed(recipe_file):
    overrides = ["optimizer.lr=1", "optimizer.lr=3e-4", "optimizer.betas=[0.8, 0]", "speed.stage=1"]
    recipe = load_recipe(recipe_file, [*overrides, "trainer.gradient_clip_val=null", "model.config.rms_norm_eps=1e-5"])
    assert recipe.optimizer.lr == 3e-4
    assert recipe.optimizer.betas == [0.8, 0.0]
    assert recipe.speed == {"stage": 1}
    assert recipe.trainer.gradient_clip_val is None
    assert recipe.model.config["rms_norm_eps"] == 1e-5
    assert recipe.model.config["hidden_size"] == 16


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", "Did you mean 'trainer.max_steps'"),
        ("traner.max_steps=3", "Did you mean 'trainer'"),
        ("lr=3", "Did you mean 'optimizer.lr'"),
        ("trainer.batch_size=3", "Did you mean 'data.batch_size'"),
        ("speed.stag=1", "Did you mean 'stage'"),
        ("speed.stage=two", "speed section: stage must be"),
        ("trainer.precision=bf16-mix", "trainer.precision 'bf16-mix'. Did you mean 'bf16-mixed'"),
        ("trainer.max_steps=many", "trainer.max_steps must be a whole number"),
        ("trainer.max_steps=2.5", "trainer.max_steps must be a whole number"),
        ("trainer.max_steps=true", "trainer.max_steps must be a whole number"),
        ("trainer.max_steps=", "trainer.max_steps has no value"),
        ("trainer.max_steps=${seed}", "trainer.max_steps must be a whole number"),
        ("trainer.max_steps=0", "trainer.max_steps must be at least 1"),
        ("trainer.max_steps=???", "trainer.max_steps has no value"),
        ("trainer.max_steps.x=1", "trainer.max_steps is 4, which has no keys"),
        ("trainer.max_steps", "not of the form key=value"),
        ("trainer.devices=0", "trainer.devices must be auto or"),
        ("trainer.devices=[0, 1]", "trainer.devices must be auto or"),
        ("trainer=3", "trainer must be a section"),
        ("trainer=null", "trainer.max_steps has no value"),
        ("optimizer.lr=.nan", "optimizer.lr must be finite"),
        ("optimizer.lr=-1", "optimizer.lr must be above 0"),
        ("optimizer.betas=[0.9]", "optimizer.betas must be two numbers"),
        ("optimizer.betas=[a, b]", "optimizer.betas must be a list of numbers"),
        ("optimizer.betas=[0.9", "invalid YAML"),
        ("data.validation_fraction=1", "data.validation_fraction must be above 0 and below 1"),
        ("data.path=", "data.path is empty"),
        ("model.config=null", "names no model"),
        ("data.path=[]", "data.path is empty"),
        ("data.validation_path=[1]", "must be a path or a list of them"),
        ("data.format=chats", "Did you mean 'chat'"),
        ("optimizer.name=adamw8bit", "Did you mean 'adamw_8bit'"),
        ("model.lora.r=8", "Set model.pretrained"),
        ("model={pretrained: x, lora: {alpha: 8}}", "Did you mean 'lora_alpha'"),
        ("model={pretrained: x, lora: {r: 0}}", "model.lora.r must be a whole number from 1"),
        ("model={pretrained: x, lora: {target_modules: q_proj}}", "all-linear or a list"),
        ("extends=quickstart", "belongs in a recipe's file"),
        ("seed=-1", "seed must be from 0"),
    ],
)
def test_bad_override_names_the_key(recipe_file, override, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(recipe_file, [override])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sead: 1", "Did you mean 'seed'"),
        ("on: 1", "Unknown key 'on'"),
        ("scheduler.name: linear", "write `name:` indented under `scheduler:`"),
        ("data: {}", "tiny.yaml, line 7: invalid YAML: the key 'data' appears twice"),
        ("speed: {stage: 1, stage: 2}", "the key 'stage' appears twice"),
        ("speed:\n\tstage: 1", "tiny.yaml, line 8: invalid YAML"),
        ("output_dir: no", "output_dir must be text, but is False"),
        ("seed: !!python/object/apply:os.getpid []", "tiny.yaml, line 7: invalid YAML"),
        ("speed: &self {stage: *self}", "refers to itself"),
        ("seed: \0", "tiny.yaml, line 7: invalid YAML: remove character 0x0"),
    ],
)
def test_bad_line_in_the_file_is_named(recipe_file, line, message):
    recipe_file.write_text(recipe_file.read_text() + line)
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(recipe_file)


def aliases(first, later, count):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {later.replace('@', f'*a{n}')}" for n in range(count))]
    )


PAST_A_LIMIT = {
    "size": ("#" * 2**18 + "\n", "a recipe may have 262,144"),
    "nesting": ("a: " + "[" * 5000, "line 1: invalid YAML: it is nested more than 32 deep"),
    "nesting by aliases": (aliases("[]", "[@]", 40), "line 32: invalid YAML: it is nested more than 32 deep"),
    "alias bomb": (aliases("[x]", "[@, @, @, @, @, @, @, @, @]", 30), "line 5: invalid YAML: it has more than 10,000"),
    "merge bomb": (aliases("{x: 1}", "{<<: [@, @, @, @, @, @, @, @, @]}", 12), "more than 10,000"),
}


@pytest.mark.parametrize(("text", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_recipe_past_a_limit_is_refused(recipe_file, text, message):
    recipe_file.write_text(text)
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(recipe_file)


def test_whole_number_may_have_an_exponent(recipe_file):
    overrides = ["speed.bucket_size=5e8", "trainer.max_steps=1e4", "model.config.rope_parameters.rope_theta=1e6"]
    recipe = load_recipe(recipe_file, [*overrides, "sequence_length_warmup.schedule={start: 2, end: 8, steps: 1e3}"])
    values = recipe.speed["bucket_size"], recipe.trainer.max_steps, recipe.model.config["rope_parameters"]["rope_theta"]
    assert repr(values) == "(500000000, 10000, 1000000.0)"


def test_empty_file_is_refused(recipe_file):
    recipe_file.write_text("# nothing\n")
    with pytest.raises(RecipeError, match="holds no recipe"):
        load_recipe(recipe_file)


def test_file_saved_on_windows_gives_the_same_recipe(recipe_file):
    clean = load_recipe(recipe_file)
    recipe_file.write_bytes(recipe_file.read_text().strip().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert load_recipe(recipe_file) == clean


@pytest.mark.parametrize("prompt", ["${x}", "${oc.env:HOME}", "echo ${#a[@]} ${", r"\${x} \\${y} \n", "a: b #c", "007"])
def test_prompt_stays_text(recipe_file, prompt):
    assert load_recipe(recipe_file, [f"sample.prompt={prompt}"]).sample.prompt == prompt
    recipe_file.write_text(recipe_file.read_text().replace("max_new_tokens: 4", f"prompt: '{prompt}'"))
    assert load_recipe(recipe_file).sample.prompt == prompt


def test_paths_are_relative_to_where_they_are_written(recipe_file):
    folder = Path("my recipes")
    (folder / "base").mkdir(parents=True)
    moved = folder / "tiny.yaml"
    moved.write_text(recipe_file.read_text().replace("model:\n", "model:\n  pretrained: base\n"))
    recipe = load_recipe(moved, ["resume=last.ckpt"])
    assert Path(recipe.data.path) == folder / "text.txt"
    assert Path(recipe.model.pretrained) == folder / "base"
    assert (recipe.resume, recipe.output_dir) == ("last.ckpt", "runs")


def test_builtin_recipe_is_found_by_name_from_any_folder(recipe_file):
    assert load_recipe(find_recipe("quickstart")) == load_recipe(REPOSITORY / "recipes" / "quickstart.yaml")
    assert builtin_recipes().keys() == {path.stem for path in (REPOSITORY / "recipes").glob("*.yaml")}
    with pytest.raises(RecipeError, match="Did you mean 'quickstart'"):
        find_recipe("quikstart")
