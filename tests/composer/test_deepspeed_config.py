import pytest
import torch
from composer.algorithms import GradientClipping
from composer.utils import dist
from support.composing import MixedPrecisionCPU, Task, fit, make_trainer, outcome
from support.deepspeed_configs import ADAM, ALL_AUTO, FRACTIONS, LEGACY_CURRICULUM, STATED
from support.fitting import assert_close
from support.ranks import on_ranks

from speed_strategy.composer import SequenceLengthWarmup, Speed

NOTHING = {"optimizer": lambda task: None, "schedulers": None, "max_duration": "6ba"}


def a_config_trains_as_ddp_does_with_the_same_settings(folder):
    task = Task()
    optimizer = torch.optim.AdamW(task.parameters(), **ADAM)
    by_hand = {
        "optimizer": lambda task: optimizer,
        "schedulers": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: FRACTIONS[done]),
        "step_schedulers_every_batch": True,
        "device_train_microbatch_size": 8 // dist.get_world_size(),
    }
    expected = outcome(fit(task, [GradientClipping("norm", 0.05)], **NOTHING | by_hand))
    config = STATED | {"train_batch_size": 16}
    ours = fit(Task(), [Speed(config=config)], save_folder=folder, save_interval="3ba", **NOTHING)
    assert ours.state.device_train_microbatch_size == by_hand["device_train_microbatch_size"]
    assert_close(outcome(ours), expected)
    resumed = fit(Task(), [Speed(config=config)], load_path=f"{folder}/ep0-ba3-rank0.pt", **NOTHING)
    assert_close(outcome(resumed)["weights"], expected["weights"])


def the_config_sets_the_precision_and_the_loss_scale():
    config = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}}
    state = fit(Task(), [Speed(config=config)], device=MixedPrecisionCPU(), max_duration="5ba").state
    assert (state.precision.value, state.scaler.get_scale()) == ("amp_fp16", 64)


def test_a_config_trains_and_resumes_as_ddp_does_with_the_same_settings(tmp_path):
    on_ranks(2, lambda: a_config_trains_as_ddp_does_with_the_same_settings(str(tmp_path)))
    on_ranks(1, the_config_sets_the_precision_and_the_loss_scale)


def test_auto_takes_everything_from_the_trainer():
    options = {"optimizer": lambda task: torch.optim.AdamW(task.parameters(), **ADAM), "max_duration": "4ba"}
    assert_close(outcome(fit(Task(), [Speed(config=ALL_AUTO)], **options)), outcome(fit(Task(), [], **options)))


def test_a_run_says_when_nothing_clips(monkeypatch):
    notices = []
    monkeypatch.setattr("speed_strategy.composer.deepspeed.notice", notices.append)
    make_trainer(Task(), [Speed(config={}), GradientClipping("norm", 2)])
    assert not notices
    make_trainer(Task(), [Speed(config={})])
    assert "would clip at 1.0" in notices[0]


def test_a_curriculum_becomes_an_algorithm():
    state = make_trainer(Task(), [Speed(config=LEGACY_CURRICULUM)]).state
    assert isinstance(state.algorithms[1], SequenceLengthWarmup) and state.algorithms[1].length(2) == 12


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enabled": True}}, "bf16.enabled.*no mixed precision on the CPU"),
        ({"gradient_clipping": 1}, r"gradient_clipping.*1.0.*GradientClipping\('norm', 2"),
        ({"train_micro_batch_size_per_gpu": 2}, "per_gpu.* 2.*device_train_microbatch_size=4"),
        ({"gradient_accumulation_steps": 2}, "steps.* 2.*batch_size=16, in micro-batches of 4"),
        ({"train_batch_size": 8}, "train_batch_size.* 8.*batch_size=16"),
        ({"optimizer": {"type": "AdamW"}}, "optimizer.type.*AdamW.*DecoupledAdamW"),
        ({"scheduler": STATED["scheduler"]}, "WarmupDecayLR.*Trainer has a scheduler"),
    ],
)
def test_a_conflict_names_both_sides(config, message):
    with pytest.raises(ValueError, match=message):
        fit(Task(), [Speed(config=config), GradientClipping("norm", 2)], device_train_microbatch_size=4)
