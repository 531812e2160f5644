import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from support.forking import forked_python
from support.runs import curve, weights

ARGUMENTS = [
    "-m", "speed_strategy", "run", "tiny.yaml", "trainer.devices=2", "trainer.max_steps=40", "resume=true",
    "trainer.checkpoint_every_n_steps=7", "trainer.log_every_n_steps=1", "trainer.validate_every_n_steps=15",
    "model.config.attention_dropout=0.2", "sample.max_new_tokens=0",
]  # fmt: skip


def test_two_ranks_that_are_killed_continue_to_the_unbroken_run_s_losses(recipe_file, python):
    subprocess.run([python, *ARGUMENTS, "name=whole"], check=True, timeout=240)

    # Leaving the block kills the ranks that are forks, and the loop kills those that are children.
    with forked_python() as doomed, psutil.Popen([doomed, *ARGUMENTS], stdout=subprocess.PIPE, text=True) as first:
        next(line for line in first.stdout if line.startswith("step  1/"))
        ranks = [first, *first.children(recursive=True)]
        next(line for line in first.stdout if line.startswith("step 10/"))
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
    assert 10 <= Path("runs/tiny-001/metrics.csv").read_text().count("\n") < 40

    output = subprocess.run([python, *ARGUMENTS], check=True, timeout=240, stdout=subprocess.PIPE, text=True).stdout
    assert "Continuing from step" in output
    assert [row["step"] for row in curve("tiny-001")] == list(range(41))
    assert (curve("tiny-001"), weights("tiny-001")) == (curve("whole-001"), weights("whole-001"))
