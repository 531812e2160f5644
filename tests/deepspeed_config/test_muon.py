"""Muon with AdamW as one optimizer: against torch's two, and from a DeepSpeed config against DDP."""

import pytest
import torch
from support.cases import slow_except
from support.fitting import BEYOND_STAGE_2, STAGES, Task, assert_close, fit
from support.live_ranks import on_live_ranks, once
from support.models import MLP
from support.saving import KINDS, strategy, trained, write
from support.weaving import launched, train

from speed_strategy import fabric
from speed_strategy.deepspeed_config import configure
from speed_strategy.ops.optim.muon import MuonAdamW

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
CONFIG = {"optimizer": {"type": "Muon", "params": OPTIONS | {"adam_lr": 1e-3, "eps": 1e-4}}}


def stepped(make, weights, reshape=lambda tensor: [tensor]):
    params = [part.clone().requires_grad_() for part in reshape(weights)]
    optimizer, draw = make(params), torch.Generator().manual_seed(0)
    for _ in range(4):
        for param, grad in zip(params, reshape(torch.randn(weights.shape, generator=draw)), strict=True):
            param.grad = grad
        optimizer.step()
    return torch.stack(params).reshape(weights.shape)


def ours(use_muon=True, **options):
    return lambda params: MuonAdamW([{"params": params, "use_muon": use_muon}], **OPTIONS, **options)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9")
@pytest.mark.parametrize("shape", [(7, 19), (19, 7)])
@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
def test_matrices_step_as_under_torchs_muon(shape, scaling):
    weights = torch.randn(shape)
    expected = stepped(lambda params: torch.optim.Muon(params, **OPTIONS, adjust_lr_fn=scaling), weights)
    assert_close(stepped(ours(match_adamw=scaling != "original", bf16=True), weights), expected, 1e-7)


def test_the_rest_steps_as_under_adamw_and_stacks_and_filters_as_their_matrices():
    stack, filters = torch.randn(3, 9, 5), torch.randn(6, 2, 3, 3)
    adamw = stepped(lambda params: torch.optim.AdamW(params, betas=(0.9, 0.95), **OPTIONS), stack)
    assert torch.equal(stepped(ours(use_muon=False), stack), adamw)
    assert_close(stepped(ours(), stack), stepped(ours(), stack, torch.unbind))
    assert_close(stepped(ours(), filters), stepped(ours(), filters, lambda each: [each.flatten(1)]))
    with pytest.raises(ValueError, match="use_muon=False"):
        ours()([torch.ones(3)])


def by_hand(model):
    hidden = [param for name, param in model.named_parameters() if param.ndim > 1 and "embed" not in name]
    rest = [param for param in model.parameters() if param not in set(hidden)]
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False, "lr": 1e-3}]
    return MuonAdamW(groups, eps=1e-4, match_adamw=False, **OPTIONS)


class Configured(Task):
    def configure_optimizers(self):
        return self.make_optimizer and self.make_optimizer(self)


@pytest.mark.parametrize("setup", slow_except([*STAGES, *BEYOND_STAGE_2], "stage 3, all in a file"))
@pytest.mark.parametrize("kind", slow_except(["sharded", "single"], "sharded"))
def test_a_config_trains_and_resumes_as_ddp_does(setup, kind, tmp_path):
    def run():
        expected = once(lambda: trained(fit(Configured(MLP, by_hand), strategy("ddp"), max_steps=4)))
        saving = strategy(setup, config=CONFIG, **KINDS[kind])
        assert_close(trained(write(tmp_path / kind, Configured(MLP, None), saving)), expected)
        resumed = fit(Configured(MLP, None), strategy(setup, config=CONFIG), tmp_path / kind, max_steps=4)
        assert_close(trained(resumed), expected)

    on_live_ranks(2, run)


def test_a_config_under_fabric_trains_as_one_device_does():
    def weights(strategy, make):
        woven = launched(strategy)
        model, optimizer = woven.setup(model := MLP(), make(model))
        train(woven, model, optimizer, range(3))
        return model.state_dict()

    expected = weights("auto", by_hand)
    speed = fabric.SpeedStrategy(config=CONFIG)
    assert_close(weights(speed, lambda model: speed.configure_optimizers(model)[0]), expected)
    speed.teardown()


def test_an_optimizer_of_the_users_must_agree_in_each_rate():
    spec, optimizer = configure({}, CONFIG)[1].optimizer, by_hand(MLP())
    spec.check(optimizer, "yours")
    optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.raises(ValueError, match=r"muon_lr .* comes to 0\.01"):
        spec.check(optimizer, "yours")


def test_the_state_of_deepspeeds_muon_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("saved", Configured(MLP, by_hand), strategy("speed"), step=1)
    checkpoint = torch.load("saved")
    for group in checkpoint["optimizer_states"][0]["param_groups"]:
        del group["match_adamw"], group["bf16"]
    torch.save(checkpoint, "saved")
    with pytest.raises(ValueError, match="Load the weights alone"):
        fit(Configured(MLP, by_hand), strategy("speed"), "saved")
