"""What test_trainer_calls.py hands to each launcher."""

import torch
from composer.utils import dist
from support.composing import Task, fit, speed
from support.fitting import assert_close

torch.set_num_threads(1)
expected = fit(Task(), []).state.model.state_dict()
for duration in "4ba", "10ba":
    trainer = fit(Task(), [speed("stage 3")], max_duration=duration, save_folder="checkpoints", autoresume=True)
assert_close(trainer.state.model.state_dict(), expected)
print(f"resumed on {dist.get_world_size()} ranks, and matched DDP")
