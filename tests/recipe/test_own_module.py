import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import own_modules
from support.ranks import on_ranks
from support.runs import curve, interrupted_at, plotted, rows, weights

from speed_strategy.cli.main import main
from speed_strategy.recipe.data.replay import Replayable

WITHOUT_EXTRA = """
import sys
from importlib.metadata import Distribution

hidden, find = ["transformers", "tokenizers", "peft", "matplotlib"], Distribution.from_name
sys.modules.update(dict.fromkeys(hidden))
Distribution.from_name = lambda name: find(f"hidden-{name}" if name in hidden else name)

from speed_strategy.cli.main import main

sys.exit(main(["run", "tiny.yaml"]))
"""


@pytest.fixture
def run(speed_run, recipe_file, monkeypatch):
    recipe_file.write_text(own_modules.RECIPE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return speed_run


@pytest.mark.plots
def test_it_trains_as_a_plain_loop_would_and_logs_its_own_metrics(run):
    status, output, error = run("trainer.gradient_clip_val=null")
    assert status == 0, error
    torch.manual_seed(0)
    module, data = own_modules.Scheduled(), own_modules.Data()
    data.setup("fit")
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.05, eps=1e-4), []
    for epoch in range(3):
        optimizer.param_groups[0]["lr"] = 0.05 / 2**epoch
        for batch in Replayable(data.train_dataloader(), 0, 0, lambda epoch=epoch: (epoch, 0)):
            (loss := module.loss(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    logged = rows("tiny-001")
    assert [row["loss"] for row in logged] == pytest.approx(losses[:13], abs=1e-5)
    assert [row["'=epoch"] for row in logged] == [0] * 5 + [1] * 5 + [2] * 3
    assert [row["step"] for row in logged if "val/loss" in row] == [7, 13]
    assert "val/loss: " in output
    assert len(plotted(ElementTree.parse("runs/tiny-001/plot.svg"), "validation")) == 2


def test_it_trains_without_the_recipes_extra(run):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRA], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "no plot.svg" in result.stdout and not Path("runs/tiny-001/plot.svg").exists()
    assert len(curve("tiny-001")) == 13 and weights("tiny-001")


@pytest.mark.parametrize(
    "options",
    [
        ["module.init_args.net={class_path: support.own_modules.network}"],
        ["datamodule.init_args.stream=true", "trainer.validate_every_n_steps=5"],
        ["trainer.accumulate_grad_batches=2"],
        ["module.class_path=support.own_modules:Manual", "trainer.gradient_clip_val=null"],
        ["datamodule.init_args.workers=1"],
    ],
)
def test_it_continues_at_the_same_sample_from_anywhere_in_an_epoch(run, options):
    status, _, error = run(*options, "name=whole")
    assert status == 0, error
    for step in (3, 6, 7, 8):
        with interrupted_at(step):
            run(*options, "resume=true")
    assert "Continuing from step 7" in run(*options, "resume=true")[1]
    assert len(curve("tiny-001")) == 13
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert "has finished" in run(*options, "resume=true")[1]


def epoch_rows(name):
    columns = ("step", "place_epoch", "loss_epoch", "ended")
    return [[row[column] for column in columns] for row in rows(name) if "ended" in row]


def test_what_it_logs_for_an_epoch_is_in_the_row_of_that_epoch_s_last_step(run):
    options = ["module.class_path=support.own_modules.Summing", "trainer.log_every_n_steps=4"]
    options += ["trainer.checkpoint_every_n_steps=10", "resume=true"]
    with interrupted_at(12):
        run(*options)
    assert "Continuing from step 10" in run(*options)[1]
    assert epoch_rows("tiny-001") == [[5, 2, 5, 1], [10, 12, 5, 2], [13, 21, 3, 3]]
    assert [row["step"] for row in rows("tiny-001") if "loss" in row] == [1, 4, 7, 8, 10, 12, 13]


def test_what_two_ranks_log_for_an_epoch_is_reduced(recipe_file, tmp_path):
    recipe_file.write_text(own_modules.RECIPE.replace("Scheduled", "Summing"))

    def train():
        os.chdir(tmp_path)
        return main(["run", "tiny.yaml", "trainer.devices=2", "trainer.max_steps=6"])

    assert on_ranks(2, train) == [0, 0]
    assert epoch_rows("tiny-001") == [[3, 1.5, 6, 1], [6, 11.5, 6, 2]]


def test_a_module_that_stops_early_is_saved_and_has_finished(run):
    options = ["module.class_path=support.own_modules.Stopping", "trainer.checkpoint_every_n_steps=null"]
    options += ["trainer.log_every_n_steps=2"]
    assert run(*options)[0] == 0
    assert [row["step"] for row in rows("tiny-001") if "loss" in row] == [1, 2, 3]
    assert torch.load("runs/tiny-001/last.ckpt")["global_step"] == 3
    assert "has finished" in run(*options, "resume=true")[1]
    with interrupted_at(4):
        run(*options, "resume=runs/tiny-001")
    assert "tiny-002\nContinuing from step 3" in run(*options, "resume=true")[1]


def test_a_module_s_callbacks_logger_calls_and_plateau_schedule_work(run):
    status, _, error = run("module.class_path=support.own_modules.Usual")
    assert status == 0, error
    assert [row["lr"] for row in rows("tiny-001")] == pytest.approx([0.1] * 10 + [0.01] * 3)
    assert [row["step"] for row in rows("tiny-001") if "val/loss" in row] == [5, 7, 10, 13]
    assert [path.parent for path in Path("runs").rglob("epoch*.ckpt")] == [Path("runs/tiny-001/checkpoints")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_loader_without_batches_is_an_error(run, stream):
    status, _, error = run(f"datamodule={{class_path: support.own_modules.Empty, init_args: {{stream: {stream}}}}}")
    assert (status, "gives no batch" in error) == (2, True)


def test_the_shipped_recipe_learns_with_the_recipe_s_optimizer(run, recipe_file):
    recipe_file.write_text("extends: own-module\ntrainer: {devices: 1, accelerator: cpu}")
    assert run()[0] == 0
    first, *_, last = rows("tiny-001")
    assert (first["lr"], last["lr"]) == pytest.approx((1e-2 / 20, 1e-3), rel=0.01)
    assert last["val_accuracy"] > 0.8


def test_two_ranks_match_ddp_and_continue(tmp_path):
    (tmp_path / "tiny.yaml").write_text(own_modules.RECIPE)

    def train():
        os.chdir(tmp_path)
        command = ["run", "tiny.yaml", "trainer.devices=2", "trainer.checkpoint_every_n_steps=4", "resume=true"]
        assert main([*command, "name=ddp", "trainer.strategy=ddp"]) == 0
        with interrupted_at(5):
            main(command)
        assert main(command) == 0
        torch.distributed.barrier()
        return curve("ddp-001"), curve("tiny-001")

    expected, actual = on_ranks(2, train)[0]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert [row["'=epoch"] for row in actual[:4]] == [0, 0, 0, 1], "each rank has half of the samples"


def test_ranks_that_find_different_checkpoints_say_so(tmp_path, run):
    with interrupted_at(3):
        run()
    stored = tmp_path / "runs/tiny-001/recipe.yaml"
    stored.write_text(stored.read_text().replace("devices: 1", "devices: 2"))

    def train():
        place = tmp_path / ("runs" if torch.distributed.get_rank() == 0 else "on another machine")
        return main(["run", str(stored), "resume=true", f"output_dir={place}"])

    assert on_ranks(2, train) == [2, 2]


def test_code_is_found_beside_the_recipe_that_names_it(run, recipe_file):
    Path("my project").mkdir()
    Path("my project/sibling_of_mine.py").write_text("from support.own_modules import Scheduled as Base")
    Path("my project/net_of_mine.py").write_text("from sibling_of_mine import Base\nclass Net(Base): pass")
    Path("my project/base.yaml").write_text("extends: own-module\nmodule: {class_path: net_of_mine.Net}\noptimizer:")
    recipe_file.write_text("extends: my project/base.yaml\ntrainer: {max_steps: 1, devices: 1, accelerator: cpu}")
    status, output, error = run()
    assert status == 0, error
    assert "Model: net_of_mine.Net, 99 parameters\nData: own_example.Rings" in output


def test_nothing_that_a_run_s_files_name_is_imported(run, capsys):
    Path("planted.py").write_text("open('ran', 'w').close()")
    with interrupted_at(3):
        run()
    checkpoint = torch.load("runs/tiny-001/last.ckpt")
    checkpoint["recipe"]["module"]["class_path"] = checkpoint["hyper_parameters"]["_instantiator"] = "planted.Net"
    torch.save(checkpoint, "runs/tiny-001/last.ckpt")
    stored = Path("runs/tiny-001/recipe.yaml")
    stored.write_text(stored.read_text().replace("class_path: null", "class_path: planted.Logger"))
    assert "Continuing from step 2" in run("resume=true")[1]
    assert main(["export", "runs/tiny-001/last.ckpt", "weights.safetensors"]) == 0
    assert (main(["export", "runs/tiny-001/last.ckpt", "folder"]), main(["generate", "runs/tiny-001"])) == (2, 2)
    assert "not from a recipe's language model" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("module.class_path=absent_package.Net", "no module absent_package beside the recipe"),
        ("module.class_path=support.own_modules.Scheduld", "Did you mean 'Scheduled'"),
        ("module.class_path=nets/mine.py:Net", "write my_model.Net"),
        ("module.class_path=Net", "no import path"),
        ("module.class_path=support.own_modules.network", "gives a Sequential, which is no LightningModule"),
        ("module.class_path=torch.nn.Linear", "missing a required argument: 'in_features'"),
        ("module.class_path=support.own_modules.Manual", "gradient_clip_val=null"),
        ("datamodule.init_args.worker=1", "Did you mean 'workers'"),
        ("datamodule=null", "no train_dataloader"),
        ("module=null", "datamodule is for a module of your own"),
        ("optimizer.lr=0.1", "optimizer section would have no effect"),
        ("data.batch_size=2", "data section is for the built-in language model"),
        ("logger.class_path=support.own_modules.network", "no Logger"),
        ("name=../up", "without slashes"),
    ],
)
def test_bad_input_fails_in_one_line_before_anything_starts(run, override, message):
    status, output, error = run(override)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not Path("runs").exists()


def test_a_fault_in_the_user_s_code_keeps_its_traceback(run):
    Path("faulty_of_mine.py").write_text("import a_package_that_is_missing")
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        run("module.class_path=faulty_of_mine.Net")


def test_the_trainer_pickles_and_trains_on_as_before(run):
    for name in "Scheduled", "Pickling", "PicklingWithoutOptimizer":
        status, _, error = run(f"module.class_path=support.own_modules:{name}", f"name={name}")
        assert status == 0, error
    assert weights("Pickling-001") == weights("Scheduled-001")
