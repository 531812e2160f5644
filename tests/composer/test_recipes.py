import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import runs
from support.fitting import assert_close
from support.saving import damage

COMPOSER = "backend=composer"
VARIED = [
    "model.config.attention_dropout=0.2", "trainer.accumulate_grad_batches=2", "trainer.validate_every_n_steps=3",
    "trainer.gradient_clip_val=0.3", "scheduler={name: constant, warmup_fraction: 0}", "trainer.max_steps=7",
]  # fmt: skip


def load_checkpoint(number):
    return torch.load(f"runs/tiny-{number:03}/last.ckpt", weights_only=True)


def trained(number):
    checkpoint = load_checkpoint(number)
    moments = checkpoint["optimizer_states"][0]["state"]
    return checkpoint["state_dict"], moments, checkpoint["global_step"], checkpoint["sequences_seen"]


def curve(output):
    return [float(number) for line in re.findall(r"step (\d+)/\d+  \D+(\S+)", output) for number in line]


def test_two_ranks_give_one_loss_curve_on_both_trainers(recipe_file, python):
    def run(*overrides):
        command = [python, "-m", "speed_strategy", "run", recipe_file, *VARIED, "trainer.devices=2", *overrides]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=240)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr
        assert result.stderr.count("stage 2 on 2 cpu ranks") == 1
        return result.stdout

    lightning, composer = run(), run(COMPOSER)
    assert len(curve(composer)) == 2 * (7 + 4)
    # The last digit that is printed may round the other way.
    assert curve(composer) == pytest.approx(curve(lightning), rel=3e-4)
    assert_close(trained(2), trained(1))
    assert not [path for path in Path("runs/tiny-002").iterdir() if path.is_dir()]


def test_either_backend_resumes_the_other(run):
    run(*VARIED)
    run(*VARIED, "trainer.max_steps=3")
    run(*VARIED, COMPOSER, "trainer.max_steps=6", "resume=runs/tiny-002/last.ckpt")
    run(*VARIED, "resume=runs/tiny-003/last.ckpt")
    run(*VARIED, COMPOSER, "trainer.strategy=ddp", "resume=runs/tiny-003/last.ckpt")
    assert_close(trained(4), trained(1))
    assert_close(trained(5), trained(1))


@pytest.mark.parametrize(
    "entry",
    [
        "EMA: {half_life: 2ba}",
        "SAM: {rho: 0.5}",
        "SWA: {swa_start: 1ep, swa_end: 3ep}",
        "GradientClipping: {clipping_type: value, clipping_threshold: 0.001}",
    ],
)
def test_an_algorithm_acts_as_under_ddp_and_resumes(run, entry):
    options = [*VARIED, COMPOSER, f"algorithms=[{{{entry}}}]"]
    run(*VARIED, COMPOSER)
    run(*options, "trainer.strategy=ddp")
    run(*options, "trainer.max_steps=3")
    run(*options, "resume=runs/tiny-003/last.ckpt")
    assert_close(trained(4), trained(2))
    assert (trained(2)[0]["model.lm_head.weight"] - trained(1)[0]["model.lm_head.weight"]).abs().max() > 1e-4


def test_the_other_algorithms_that_the_manual_lists_train(run):
    warmup = "{SeqLengthWarmup: {duration: 0.6, min_seq_length: 8, max_seq_length: 16}}"
    names = f"algorithms=[{warmup}, LowPrecisionGroupNorm, LowPrecisionLayerNorm]"
    outputs = [run(*VARIED, COMPOSER, names, f"trainer.strategy={name}") for name in ("ddp", "speed")]
    assert curve(outputs[1]) == pytest.approx(curve(outputs[0]), rel=3e-4)
    assert_close(trained(2)[0], trained(1)[0])


def test_plain_composer_loads_a_run_s_weights(run):
    from composer import Trainer
    from composer.models import HuggingFaceModel

    run(COMPOSER)
    path = "runs/tiny-001/last.ckpt"
    model = HuggingFaceModel(HuggingFaceModel.hf_from_composer_checkpoint(path)[0])
    Trainer(model=model, load_path=path, load_weights_only=True, device="cpu", progress_bar=False).close()
    assert_close(model.state_dict(), trained(1)[0], 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backend=compose"], "Did you mean 'composer'"),
        (["backend=lightning", "algorithms=[EMA]"], "Add backend=composer"),
        (["algorithms=EMA"], "algorithms must be a list"),
        (["algorithms=[{EMA: 3}]"], "a name with its options"),
        (["algorithms=[EMAA]"], "Did you mean 'EMA'"),
        (["algorithms=[EMA, EMA]"], "EMA more than once"),
        (["algorithms=[Speed]"], "the speed section"),
        (["algorithms=[MixUp]"], "made for images"),
        (["algorithms=[Factorize]"], "changes the architecture"),
        (["algorithms=[{EMA: {half_lif: 1ba}}]"], "Did you mean 'half_life'"),
        (["algorithms=[{EMA: {half_life: soon}}]"], "Cannot make EMA"),
        (["algorithms=[{GradientClipping: {clipping_type: nrom, clipping_threshold: 1}}]"], "Did you mean 'norm'"),
        (["algorithms=[SAM]", "trainer.devices=2", "speed.stage=3"], "remove SAM"),
        (["trainer.precision=bf16-mixed"], "Composer has no trainer.precision=bf16-mixed on the CPU"),
        (["speed.checkpoint=sharded"], "for Lightning's checkpoints only"),
    ],
)
def test_bad_input_fails_in_one_line_before_anything_starts(speed_run, overrides, message):
    status, output, error = speed_run(COMPOSER, *overrides)
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not list(Path().glob("runs/tiny*"))


@pytest.mark.parametrize("more", ["speed.stage=3", "algorithms=[{EMA: {half_life: 2ba}}]"])
def test_an_interrupted_run_continues_as_if_unbroken(run, more):
    options = [COMPOSER, *runs.INTERVALS, more, "resume=true"]
    run(*options, "name=whole")
    for step in (4, 6):
        with runs.interrupted_at(step):
            run(*options)
    assert "Continuing from step 5" in run(*options)
    assert runs.curve("tiny-001") == runs.curve("whole-001")
    assert runs.weights("tiny-001") == runs.weights("whole-001")
    assert all(row["forward_ms"] >= 0 and row["tokens"] == 64 * row["step"] for row in runs.rows("tiny-001")[1:])


def test_sigterm_on_one_rank_saves_and_ends_all(recipe_file, tmp_path):
    runs.assert_ranks_continue_after_sigterm(tmp_path, COMPOSER, "algorithms=[{EMA: {half_life: 2ba}}]")
    assert runs.weights("tiny-001") == runs.weights("whole-001")


def test_changed_data_is_refused(speed_run):
    with runs.interrupted_at(4):
        speed_run(COMPOSER, *runs.INTERVALS)
    Path("text.txt").write_text(Path("text.txt").read_text()[::-1])
    status, _, error = speed_run(COMPOSER, *runs.INTERVALS, "resume=true")
    assert (status, "text.txt has other contents" in error) == (2, True)


def test_stage_auto_trains_as_on_lightning(run):
    run("speed.stage=auto")
    run("speed.stage=auto", COMPOSER)
    assert_close(trained(2), trained(1))


def test_a_damaged_checkpoint_is_refused(run, speed_run):
    run(COMPOSER)
    damage("runs/tiny-001/last.ckpt", 0)
    status, _, error = speed_run(COMPOSER, "resume=runs/tiny-001", "trainer.max_steps=6")
    assert status == 2 and "tiny-001/last.ckpt is damaged" in error


def test_one_device_is_the_first_rank_whatever_it_has_inherited(run, monkeypatch):
    run(COMPOSER)
    for name in "RANK", "LOCAL_RANK", "NODE_RANK":
        monkeypatch.setenv(name, "1")
    run(COMPOSER)
    assert_close(trained(2), trained(1), 0)
