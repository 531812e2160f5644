import pytest
import torch
from support.runs import tensors

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.optimizer import OPTIMIZERS
from speed_strategy.recipe.run.optimizer import build_optimizer


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "adamw"])
def test_named_optimizer_gets_its_settings_and_resumes(speed_run, recipe_file, name):
    options = [f"optimizer={{name: {name}, betas: [0.8, 0.9], momentum: 0.5, eps: 1e-4}}"]
    options += ["scheduler={name: constant, warmup_fraction: 0}", "trainer.validate_every_n_steps=2"]
    optimizer = build_optimizer(torch.nn.Linear(2, 2), load_recipe(recipe_file, options), 0)
    assert type(optimizer).__name__.lower().removeprefix("fused") == name.replace("_", "")
    key, value = {"sgd": ("momentum", 0.5), "adagrad": ("eps", 1e-4)}.get(name, ("betas", (0.8, 0.9)))
    assert [group[key] for group in optimizer.param_groups] == [value] * 2
    for more in ([], ["trainer.max_steps=2"], ["resume=runs/tiny-002/last.ckpt"]):
        status, _, error = speed_run(*options, *more, "sample.max_new_tokens=0")
        assert status == 0, error
    whole, resumed = (tensors(f"tiny-00{n}") for n in (1, 3))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
