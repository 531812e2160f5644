import csv
import math
import os
import signal
import sys
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from lightning.pytorch.trainer.connectors import signal_connector
from support.ranks import on_ranks
from support.recipes import PAIRS, SECTIONS, TEXT, shrunk, with_lines, with_sections
from support.runs import INTERVALS, curve, doing_at, interrupted_at, plotted, rows, starts, weights

from speed_strategy.checkpoint.location import Location
from speed_strategy.cli.main import main
from speed_strategy.recipe import train as runner
from speed_strategy.recipe.backends.lightning import CausalLanguageModel
from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.config.resolved import resolved_values, to_yaml
from speed_strategy.recipe.run import folder as run_folder
from speed_strategy.recipe.run import plot
from speed_strategy.recipe.run.folder import MetricsFile


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.plots
def test_folder_tells_what_ran_and_its_recipe_runs_again_from_elsewhere(speed_run, tmp_path, monkeypatch):
    status, output, error = speed_run("trainer.peak_flops=1e9", "trainer.validate_every_n_steps=3", "seed=5")
    assert status == 0, error
    assert contents("runs/tiny-001").keys() - {".lock"} == {
        "recipe.yaml", "versions.yaml", "metrics.csv", "plot.svg", "last.ckpt", "best.ckpt",
    }  # fmt: skip
    (versions,) = yaml.safe_load(Path("runs/tiny-001/versions.yaml").read_text())
    assert (versions["torch"], versions["devices"]) == (metadata.version("torch"), 1)
    first = rows("tiny-001")[1:]
    assert [(row["step"], row["tokens"], "validation_loss" in row) for row in first] == [
        (step, 64 * step, step > 2) for step in (1, 2, 3, 4)
    ]
    weights_in_products = 4 * 16 * 16 + 3 * 16 * 32 + 16 * 257
    for row in first:
        assert f"loss {row['loss']:6.3f}" in output
        assert row["tokens_per_second"] == pytest.approx(64_000 / row["step_ms"])
        assert row["mfu"] == pytest.approx(row["tokens_per_second"] * (6 * weights_in_products + 12 * 16 * 16) / 1e9)
    picture = ElementTree.parse("runs/tiny-001/plot.svg")
    assert [len(plotted(picture, name)) for name in ("loss", "validation", "speed")] == [4, 3, 4]

    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    Path("tiny.yaml").write_bytes((tmp_path / "runs/tiny-001/recipe.yaml").read_bytes())
    assert speed_run()[0] == 0
    monkeypatch.chdir(tmp_path)
    assert curve("tiny-002") == curve("tiny-001")


@pytest.mark.parametrize("text", ["3e-4", "null", "yes", "${HOME} #: x", "\u65e5\u672c\r\n\x1b\x85 ", "2024-01-01", ""])
def test_text_in_a_stored_recipe_stays_text(recipe_file, text):
    Path("stored.yaml").write_text(
        to_yaml(resolved_values(load_recipe(recipe_file, [f"sample.prompt={text}"]))), "utf-8"
    )
    assert load_recipe(Path("stored.yaml")).sample.prompt == text


@pytest.mark.parametrize("sections", [(), tuple(SECTIONS)])
def test_one_command_line_starts_continues_and_then_leaves_alone(speed_run, sections):
    options = [*with_sections(*sections), *INTERVALS]
    speed_run(*options, "name=unbroken", "trainer.checkpoint_every_n_steps=null")
    speed_run(*options, "name=whole")
    assert weights("whole-001") == weights("unbroken-001"), "saving changes nothing"
    # Before any checkpoint, after one inside an epoch, and after one at a validation.
    for step in (2, 4, 6):
        with interrupted_at(step):
            speed_run(*options, "resume=true")
    with open("runs/tiny-001/metrics.csv", "a") as file:
        file.write("1")
    assert "Continuing from step 5" in speed_run(*options, "resume=true")[1]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
    assert starts("tiny-001") == [0, 0, 3, 5]

    before = contents("runs/tiny-001")
    status, output, _ = speed_run(*options, "resume=true", "sample.prompt=other")
    assert (status, "tiny-001 has finished" in output) == (0, True)
    assert contents("runs/tiny-001") == before
    assert not Path("runs/tiny-002").exists()


def test_lora_at_stage_3_continues_from_sharded_adapters_and_generates(recipe_file, chat_folder, tmp_path):
    command = ["run", "lora", *shrunk("lora", chat_folder), "trainer.devices=2", "trainer.max_steps=4", "resume=true"]
    command += ["speed={stage: 3, min_sharded_size: 1, checkpoint: sharded, save_frozen: false}", "optimizer.lr=0.1"]
    command += ["trainer.checkpoint_every_n_steps=2", "model.lora.lora_dropout=0.2"]

    def train():
        os.chdir(tmp_path)
        assert main([*command, "name=whole"]) == 0
        with interrupted_at(3):
            main(command)
        assert main(command) == 0

    on_ranks(2, train)
    assert curve("lora-001") == curve("whole-001")
    assert "from_step: 2" in Path("runs/lora-001/versions.yaml").read_text()
    assert main(["generate", "runs/lora-001", "--max-new-tokens=2"]) == 0


def test_each_run_of_a_sweep_continues_its_own_folder(speed_run):
    sweep = [["optimizer.lr=0.1"], ["optimizer.lr=0.1", "model.config.attention_dropout=0.1"]]
    common = ["trainer.checkpoint_every_n_steps=1", "resume=true"]
    with interrupted_at(2):
        speed_run(*sweep[0], *common)
    assert "has another model.config.attention_dropout" in speed_run(*sweep[1], *common)[1]
    assert "tiny-001\nContinuing from step 1" in speed_run(*sweep[0], *common)[1]


def test_a_run_begun_from_another_s_checkpoint_goes_back_to_that(speed_run):
    speed_run("trainer.max_steps=2")
    with interrupted_at(3):
        speed_run("resume=runs/tiny-001")
    assert "tiny-002\nContinuing from step 2" in speed_run("resume=true")[1]
    assert [row["step"] for row in rows("tiny-002")] == [2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message", "checkpoint"),
    [
        (lambda: Path("data/b.txt").write_text(TEXT[::-1]), "b.txt has other contents", "single"),
        (lambda: Path("data/c.txt").write_text("More."), "c.txt is new", "sharded"),
        (lambda: Path("data/a.txt").unlink(), "a.txt is gone", "single"),
        (lambda: Path("text.txt").write_text(TEXT[:99]), "text.txt has other contents", "single"),
    ],
)
def test_changed_data_is_refused_and_the_way_out_works(speed_run, change, message, checkpoint):
    os.mkdir("data")
    Path("data/a.txt").write_text(TEXT[:200])
    Path("data/b.txt").write_text(TEXT)
    options = [*INTERVALS, "data.path=data", "data.validation_path=text.txt", f"speed.checkpoint={checkpoint}"]
    with interrupted_at(4):
        speed_run(*options)
    before = curve("tiny-001")
    change()
    status, output, error = speed_run(*options, "resume=true")
    assert (status, output, error.count("\n"), curve("tiny-001")) == (2, "", 1, before)
    assert message in error and f"resume={Path('runs/tiny-001')}," in error
    with interrupted_at(4):
        speed_run(*options, "resume=runs/tiny-001")
    assert "tiny-002\nContinuing from step 3" in speed_run(*options, "resume=true")[1]


def test_a_changed_template_is_refused_and_data_that_was_only_written_again_is_not(speed_run):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    options = [*INTERVALS, with_lines(*PAIRS), "data.chat_template=turns.jinja", "resume=true"]
    Path("turns.jinja").write_text(template)
    with interrupted_at(4):
        speed_run(*options)
    Path("turns.jinja").write_text(template + ";")
    status, _, error = speed_run(*options)
    assert (status, "the chat template" in error) == (2, True)
    Path("turns.jinja").write_text(template + "{# The same text. #}")
    with_lines(*PAIRS)
    assert "Continuing from step 3" in speed_run(*options)[1]


@pytest.mark.skipif(sys.platform == "win32", reason="SLURM's signal is POSIX's")
def test_slurm_s_signal_saves_where_the_requeued_job_looks(speed_run, monkeypatch):
    options = [*INTERVALS, "trainer.checkpoint_every_n_steps=null", "trainer.log_every_n_steps=2", "resume=true"]
    speed_run(*options, "name=whole")
    Path("hpc_ckpt_1.ckpt").write_text("Another job left this.")
    job = {"JOB_ID": "7", "NTASKS": "1", "NTASKS_PER_NODE": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    commands = []
    monkeypatch.setattr(signal_connector, "call", lambda command: commands.append(command) or 0)
    with doing_at(4, lambda: signal.raise_signal(signal.SIGUSR1)), interrupted_at(5):
        speed_run(*options)
    assert commands == [["scontrol", "requeue", "7"]]
    assert "Continuing from step 4" in speed_run(*options)[1]
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))


def test_a_folder_in_use_is_not_continued(speed_run, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_SECONDS", 0)
    with interrupted_at(2):
        speed_run()
    with FileLock("runs/tiny-001/.lock"):
        status, _, error = speed_run("resume=true")
    assert (status, "still training in" in error) == (2, True)


def test_a_run_that_finishes_while_another_gets_ready_to_continue_it_stays_as_it_is(speed_run, monkeypatch):
    with interrupted_at(4):
        speed_run(*INTERVALS)
    stale = runner.find_start(load_recipe(Path("tiny.yaml"), [*INTERVALS, "name=tiny", "resume=true"]))
    speed_run(*INTERVALS, "resume=true")
    before = contents("runs/tiny-001")
    monkeypatch.setattr(runner, "find_start", lambda recipe: stale)
    status, _, error = speed_run(*INTERVALS, "resume=true")
    assert (status, "meanwhile" in error, contents("runs/tiny-001")) == (2, True, before)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_is_no_success_and_says_how_to_go_on(speed_run, capsys, request, number, status):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with doing_at(4, lambda: signal.raise_signal(number)), pytest.raises(SystemExit) as stop:
        speed_run(*INTERVALS)
    assert (stop.value.code, "With resume=true" in capsys.readouterr().out) == (status, True)


def test_a_full_disk_ends_the_run_in_one_line_and_the_last_checkpoint_continues_it(speed_run):
    def full(self):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, doing_at(4, lambda: patch.setattr(Location, "create", full)):
        status, _, error = speed_run(*INTERVALS)
    assert (status, ".ckpt: [Errno 28]" in error.splitlines()[-1]) == (2, True)
    assert "Continuing from step 3" in speed_run(*INTERVALS, "resume=true")[1]


def test_an_unusable_folder_for_offloading_ends_the_run_in_one_line(speed_run):
    status, _, error = speed_run("speed.offload_optimizer=true", "speed.nvme_path=text.txt")
    assert (status, "text.txt" in error.splitlines()[-1]) == (2, True)


def test_dropout_draws_from_one_stream_from_each_validation_to_the_next(speed_run, monkeypatch):
    """Stored loss curves depend on it."""
    drawn, expected = [], []

    def draw(self, batch):
        drawn.append(torch.rand(()).item())
        return sum(weight.sum() for weight in self.parameters()) * 0

    monkeypatch.setattr(CausalLanguageModel, "training_step", draw)
    speed_run(*INTERVALS, "seed=9")
    for first, count in ((0, 5), (5, 2)):
        torch.manual_seed(int(np.random.SeedSequence([9, first, 0]).generate_state(1)[0]))
        expected += [torch.rand(()).item() for _ in range(count)]
    assert drawn == expected


@pytest.mark.plots
def test_a_diverged_run_keeps_its_sound_checkpoint(speed_run):
    options = ["trainer.strategy=ddp", "trainer.checkpoint_every_n_steps=1", "trainer.max_steps=6", "optimizer.lr=1e30"]
    status, output, error = speed_run(*options)
    assert (status, "not saved" in output, "diverged" in error) == (2, True, True)
    assert all(tensor.isfinite().all() for tensor in torch.load("runs/tiny-001/last.ckpt")["state_dict"].values())
    ElementTree.parse("runs/tiny-001/plot.svg")


def test_another_logger_gets_what_the_file_gets(speed_run):
    logger = "logger={class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: ., name: log}}"
    assert speed_run(logger)[0] == 0
    with open("log/version_0/metrics.csv") as file:
        logged = [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]
    assert logged == pytest.approx([row["loss"] for row in rows("tiny-001")[1:]])


def test_tensorboard_shows_each_step_once_after_a_resume(speed_run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = ["tensorboard=true", "trainer.checkpoint_every_n_steps=2", "resume=true"]
    with interrupted_at(4):
        speed_run(*options)
    speed_run(*options)
    shown = events.EventAccumulator("runs/tiny-001/tensorboard").Reload().Scalars("loss")
    assert [point.step for point in shown] == [1, 2, 3, 4]
    assert [point.value for point in shown] == pytest.approx([row["loss"] for row in rows("tiny-001")[1:]])


def test_missing_tensorboard_is_explained_before_a_folder_is_made(speed_run, monkeypatch):
    for name in ("tensorboard", "tensorboardX"):
        monkeypatch.setitem(sys.modules, name, None)
    status, _, error = speed_run("tensorboard=true")
    assert (status, "pip install tensorboard" in error, Path("runs/tiny-001").exists()) == (2, True, False)


def test_names_of_metrics_stay_text_and_survive_a_spreadsheet(tmp_path):
    path, names = tmp_path / "metrics.csv", ["=1+1", "@SUM(A1)", 'a,"b"\nc', "\u635f\u5931"]
    MetricsFile(path, 0).add(1, dict.fromkeys(names, -0.5))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    MetricsFile(path, 1).add(2, dict.fromkeys(names, math.inf))
    with path.open(encoding="utf-8", newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["step", "'=1+1", "'@SUM(A1)", *names[2:]]
    assert lines == [["1", *["-0.5"] * 4], ["2", *["inf"] * 4]]


def test_rows_that_could_not_be_written_come_later(speed_run, monkeypatch):
    encode, calls = run_folder._encoded, []

    def locked_for_a_while(lines):
        calls.append(lines)
        if len(calls) in (2, 3):
            raise PermissionError(13, "The file is open in another program")
        return encode(lines)

    monkeypatch.setattr(run_folder, "_encoded", locked_for_a_while)
    status, _, error = speed_run()
    assert (status, error.count("training goes on")) == (0, 1)
    assert [row["step"] for row in rows("tiny-001")] == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("losses", [[], [0], [3, 3], [math.nan, math.inf, -2], [1e-9, 2e-9], [1e38, 1], range(5000)])
def test_any_losses_are_drawn_inside_the_picture(losses):
    title, settings = "<script>&\x01 $\\frac$ \u65e5\u672c", dict(matplotlib.rcParams.find_all("svg|text"))
    data = {step: {"loss": loss, "tokens_per_second": 0} for step, loss in enumerate(losses, 1)}
    picture = ElementTree.fromstring(plot.draw(title, data, max(len(data), 1)))
    assert "<script>&\\x01 $\\frac$ \u65e5\u672c" in picture.itertext()
    points, (_, _, width, height) = plotted(picture, "loss"), map(float, picture.get("viewBox").split())
    assert len(points) == (625 if len(losses) == 5000 else sum(map(math.isfinite, losses)))
    assert all(0 < x < width and 0 < y < height for x, y in points)
    assert dict(matplotlib.rcParams.find_all("svg|text")) == settings


@pytest.mark.parametrize("interrupted", [False, True])
def test_run_puts_back_the_environment_and_signal_handlers(speed_run, monkeypatch, interrupted):
    def process_state():
        return dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    def press_ctrl_c():
        raise KeyboardInterrupt  # Lightning then has SIGINT ignored.

    monkeypatch.setenv("GROUP_RANK", "3")  # A run of one rank removes it.
    before = process_state()
    with doing_at(2, press_ctrl_c) if interrupted else nullcontext(), suppress(SystemExit):
        assert speed_run("trainer.strategy=ddp")[0] == (130 if interrupted else 0)
    assert rows("tiny-001")[-1]["step"] == (2 if interrupted else 4)
    assert process_state() == before
