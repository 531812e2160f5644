import logging

import pytest
import torch
from support.deepspeed_configs import ADAM, ALL_AUTO, FRACTIONS, LEGACY_CURRICULUM, STATED
from support.fitting import assert_close, oracle
from support.models import MLP
from support.ranks import on_ranks
from support.weaving import launched, set_up, train

from speed_strategy.fabric import SpeedStrategy

CONFIG = STATED | {"gradient_accumulation_steps": "auto"}


def a_config_trains_as_ddp_does_with_the_same_settings():
    def by_hand(model):
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, FRACTIONS.__getitem__)

    def weights(fabric, configure, clip):
        optimizer, scheduler = configure(model := MLP())
        model, optimizer = fabric.setup(model, optimizer)
        for step in range(6):
            train(fabric, model, optimizer, [step], clip=clip)
            scheduler.step()
        return model.state_dict()

    expected = weights(launched(oracle()), by_hand, {"max_norm": 0.05})
    strategy = SpeedStrategy(config=CONFIG)
    assert_close(weights(launched(strategy), lambda model: strategy.configure_optimizers(model, 6), None), expected)
    strategy.teardown()


def test_a_config_trains_as_ddp_does_with_the_same_settings():
    on_ranks(2, a_config_trains_as_ddp_does_with_the_same_settings)


def test_the_config_sets_the_precision_and_auto_takes_the_loops_optimizer():
    fabric = launched(SpeedStrategy(config=ALL_AUTO | {"fp16": {"enabled": True, "loss_scale": 8}}))
    train(fabric, *set_up(fabric))
    assert (fabric.strategy.precision.precision, fabric.strategy.precision.scaler.get_scale()) == ("16-mixed", 8)
    fabric.strategy.teardown()


def test_a_run_says_that_nothing_clips_or_schedules(caplog):
    fabric = launched(SpeedStrategy(config={"scheduler": ALL_AUTO["scheduler"]}))
    with caplog.at_level(logging.INFO, logger="lightning.pytorch"):
        set_up(fabric)
    fabric.strategy.teardown()
    assert "would clip at 1.0" in caplog.text and "is unused" in caplog.text


def test_a_scheduler_that_changes_the_betas_is_no_conflict():
    scheduler = {"type": "OneCycle", "params": {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2}}
    fabric = launched(SpeedStrategy(config=CONFIG | {"scheduler": scheduler}))
    _, optimizer = set_up(fabric, make_optimizer=lambda model: fabric.strategy.configure_optimizers(model)[0])
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.99)
    fabric.strategy.teardown()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enabled": True}}, "bf16.enabled.*Fabric has precision='32-true'"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps.*your loop"),
        ({"gradient_clipping": 1}, "gradient_clipping.*clip_gradients"),
        ({"optimizer": {"type": "Lion"}}, "optimizer.type.*Lion.*AdamW"),
        ({"scheduler": STATED["scheduler"]}, "scheduler.*configure_optimizers"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler.*configure_optimizers"),
        (LEGACY_CURRICULUM, "curriculum_learning.*for the Trainer"),
    ],
)
def test_what_the_loop_would_have_to_do_is_refused(config, message):
    strategy = SpeedStrategy(config=config)
    with pytest.raises(ValueError, match=message):
        fabric = launched(strategy, precision="32-true")
        train(fabric, *set_up(fabric), clip={"max_norm": 1})
    strategy.teardown()
