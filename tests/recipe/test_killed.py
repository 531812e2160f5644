import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.runs import curve, weights

OPTIONS = [
    "trainer.devices=2", "trainer.max_steps=120", "trainer.checkpoint_every_n_steps=7", "trainer.log_every_n_steps=1",
    "trainer.validate_every_n_steps=50", "model.config.attention_dropout=0.2", "sample.max_new_tokens=0", "resume=true",
]  # fmt: skip


@pytest.mark.thorough
def test_two_ranks_that_are_killed_continue_to_the_unbroken_run_s_losses(recipe_file):
    command = [sys.executable, "-m", "speed_strategy", "run", recipe_file, *OPTIONS]
    subprocess.run([*command, "name=whole"], check=True, timeout=240)

    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        for line in first.stdout:
            if line.startswith("step   1/"):
                ranks = [first, *first.children(recursive=True)]
            if line.startswith("step  24/"):
                break
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
    assert 24 <= Path("runs/tiny-001/metrics.csv").read_text().count("\n") < 120

    output = subprocess.run(command, check=True, timeout=240, stdout=subprocess.PIPE, text=True).stdout
    assert "Continuing from step" in output
    assert [row["step"] for row in curve("tiny-001")] == list(range(1, 121))
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
