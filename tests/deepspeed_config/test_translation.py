import contextlib
import copy
import inspect
import random
from dataclasses import fields

import pytest
import torch
from lightning.fabric.strategies import DeepSpeedStrategy as FabricDeepSpeed
from lightning.pytorch.strategies import DeepSpeedStrategy
from support.deepspeed_configs import ALL_AUTO, LEGACY_CURRICULUM, RAMP, STATED, curriculum, random_ltd

from speed_strategy import SpeedStrategy, fabric
from speed_strategy.config import SpeedConfig
from speed_strategy.deepspeed_config import configure
from speed_strategy.deepspeed_config.precision import GradScaler, LossScale
from speed_strategy.deepspeed_config.scheduler import SCHEDULES
from speed_strategy.lightning import Curriculum, SequenceLengthWarmup, TokenDropping
from speed_strategy.ops import FusedLion

NVME = {"device": "nvme", "nvme_path": "/fast"}
OFFLOADED = {"stage": 3, "offload_optimizer": True, "offload_parameters": True}
BY_RARITY = RAMP | {"difficulty_type": "value", "index_to_sample_path": "my analysis/rare/rare_index_to_sample"}
TECHNIQUES = (Curriculum, SequenceLengthWarmup, TokenDropping)


def translated(config):
    return configure({}, config)[1]


def test_a_config_that_only_the_environment_names_is_reported(monkeypatch):
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", "ds.json")
    (line,) = translated(None).report()
    assert "pass config='ds.json'" in line
    assert not translated({}).report()


@pytest.mark.parametrize(
    ("zero", "options"),
    [
        ({}, {}),
        (True, {"stage": 1}),
        ({"stage": 0, "offload_optimizer": {"device": "cpu"}}, {"stage": 1}),
        ({"stage": 2, "reduce_bucket_size": 5e8}, {"accumulate_locally": False, "bucket_size": 500_000_000}),
        ({"stage": 1, "reduce_bucket_size": "5e8"}, {"stage": 1, "bucket_size": 500_000_000}),
        ({"stage": 1, "cpu_offload": True, "offload_param": NVME}, {"stage": 1, "offload_optimizer": True}),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, {"stage": 3}),
        ({"stage": 3, "offload_param": NVME}, OFFLOADED | {"nvme_path": "/fast"}),
        ({"stage": 3, "stage3_param_persistence_threshold": 1e4}, {"stage": 3, "min_sharded_size": 10_001}),
        ({"stage": 3, "mics_shard_size": -1}, {"stage": 3}),
    ],
)
def test_zero_optimization(zero, options):
    assert SpeedStrategy(config={"zero_optimization": zero}).config == SpeedConfig(**options)


@pytest.mark.parametrize(
    ("theirs", "ours"), [(DeepSpeedStrategy, SpeedStrategy), (FabricDeepSpeed, fabric.SpeedStrategy)]
)
def test_every_keyword_of_lightnings_strategy_is_taken(theirs, ours):
    defaults = {name: each.default for name, each in inspect.signature(theirs).parameters.items()}
    assert ours(**defaults).config == SpeedConfig(bucket_size=200_000_000)
    on_disk = {"offload_optimizer_device": "nvme", "offload_params_device": "nvme"}
    config = ours(**defaults | OFFLOADED | on_disk).config
    assert config == SpeedConfig(bucket_size=200_000_000, nvme_path="/local_nvme", **OFFLOADED)
    assert ours(**defaults | OFFLOADED).config.nvme_path is None
    assert ours(**defaults | {"zero_optimization": False}).config.stage == 1


def test_keywords_meet_the_config():
    assert not SpeedStrategy(exclude_frozen_parameters=True).config.save_frozen
    assert SpeedStrategy(config=ALL_AUTO, reduce_bucket_size=5e8, fuse=False).config.bucket_size == 500_000_000
    assert configure({"pin_memory": True}, {"aio": {}})[1].source.ignored == ["pin_memory", "aio"]
    as_from_a_command_line = {field.name: field.default for field in fields(SpeedConfig)}
    assert SpeedStrategy(config=ALL_AUTO, **as_from_a_command_line).config.stage == 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stage": 2}, r"zero_optimization\.stage in the DeepSpeed config is 3, but stage=2"),
        ({"hysteresis": 1}, r"fp16\.hysteresis in the DeepSpeed config is 2, but hysteresis is 1"),
        ({"initial_scale_power": "high"}, "^initial_scale_power must be a whole number"),
    ],
)
def test_keywords_that_contradict_the_config_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        SpeedStrategy(config=ALL_AUTO, **keywords)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {}}, "Unknown key 'zero_optimisation'. Did you mean 'zero_optimization'"),
        ({"fp16": {"enable": True}}, "In fp16 in .*Unknown key 'enable'. Did you mean 'enabled'"),
        ({"optimizer": {"type": "Adam", "params": {"beta": 1}}}, "Did you mean 'betas'"),
        ({"optimizer": {"type": "AdamX"}}, "Did you mean 'Adam"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type.*lacks.*FusedLAMB"),
        ({"optimizer": {"type": "Muon", "params": {"per_head_muon": True}}}, "per_head_muon.*change results"),
        ({"optimizer": {"type": "Muon", "params": {"adam_w_mode": False}}}, "adam_w_mode.*change results"),
        ({"optimizer": {"type": "OneBitAdam"}}, "optimizer.type.*lacks"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction.*change results"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps.*needs a value"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights.*change results"),
        ({"zero_optimization": {"stage": 4}}, "stage.*0, 1, 2 or 3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "nvme_path.*needs a value"),
        ({"progressive_layer_drop": {"enabled": True}}, "progressive_layer_drop.*change results"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size.*change results"),
        ({"tensor_parallel": {"tp": {"tp_size": 2}}}, "tp_size.*change results"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op.*change results"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16.enabled.*bf16.enabled"),
        ({"gradient_clipping": float("nan")}, "gradient_clipping.*must be a number"),
        ({"gradient_accumulation_steps": 1.5}, "must be a whole number"),
        (curriculum(rare=BY_RARITY | {"clustering_type": "single_cluster"}), "rare.*single_cluster"),
        (curriculum(rare=BY_RARITY | {"difficulty_type": "percentile"}), "max_difficulty.*must be 100"),
        (curriculum(rare=BY_RARITY | {"schedule_type": "custom"}), "schedule_type.*fixed_linear"),
        (random_ltd(4, 8, 2, 4, hidden_state_order="seq_batch_dim"), "hidden_state_order.*layouts"),
    ],
)
def test_what_is_unknown_wrong_or_would_change_results_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        SpeedStrategy(config=config)


def test_keys_that_deepspeed_does_not_read_are_reported_as_ignored():
    config = {"comms_config": {"enabled": True}, "cuda_visible_devices": "0,1", "zero_optimization": {"aio": {}}}
    (line,) = translated(config).report()
    assert line.startswith("ignored") and line.endswith("comms_config, cuda_visible_devices, zero_optimization.aio")


def test_what_is_turned_off_is_not_refused():
    off = {"amp": {"enabled": False, "opt_level": "O2"}, "curriculum_learning": {"enabled": False, "x": 1}}
    off["tensor_parallel"] = {"autotp_size": 1, "tp_overlap_comm": False}
    config = curriculum(rare=BY_RARITY)
    config["data_efficiency"]["enabled"] = False
    translation = translated(config | off)
    assert not translation.techniques and "data_efficiency.enabled is false" in translation.report()[0]


def test_any_value_in_any_place_gives_a_translation_or_a_value_error():
    def places(section):
        for key, value in section.items():
            yield section, key
            yield from places(value) if isinstance(value, dict) else ()

    loop = []
    loop.append(loop)
    values = [None, "auto", "", "x", True, -1, 0, 0.5, 10**400, 1e300, [], [1, "x"], [0, 0], {}, {1: 2}, loop]
    configs = [ALL_AUTO, STATED, LEGACY_CURRICULUM, curriculum(rare=BY_RARITY), random_ltd(4, 16, 9, 4)]
    draw, accepted = random.Random(0), 0
    for _ in range(1500):
        config = copy.deepcopy(draw.choice(configs))
        section, key = draw.choice(list(places(config)))
        section[key] = draw.choice(values)
        with contextlib.suppress(ValueError):
            translation = translated(config)
            translation.build_techniques(TECHNIQUES, (), "")
            if translation.scheduler:
                assert translation.scheduler.schedule(lambda: 10)(5, 0.1) >= 0
            accepted += 1
    assert 0 < accepted < 1500


@pytest.mark.parametrize(
    ("name", "params", "kind", "expected"),
    [
        ("Adam", {}, torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0}),
        ("adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, {"weight_decay": 0.1}),
        ("AdamW", {"adam_w_mode": False, "torch_adam": True}, torch.optim.AdamW, {"weight_decay": 0.01}),
        ("Lion", {}, FusedLion, {"lr": 1e-3, "betas": (0.9, 0.999)}),
        ("SGD", {"lr": "1e-2", "momentum": 0.9, "nesterov": True}, torch.optim.SGD, {"lr": 0.01, "nesterov": True}),
    ],
)
def test_optimizers_have_deepspeeds_defaults(name, params, kind, expected):
    optimizer = translated({"optimizer": {"type": name, "params": params}}).optimizer.build(torch.nn.Linear(2, 2))
    assert type(optimizer) is kind and optimizer.defaults | expected == optimizer.defaults


def test_an_optimizer_with_another_kind_of_decay_conflicts():
    spec = translated({"optimizer": {"type": "Adam", "params": {"weight_decay": 0.1}}}).optimizer
    with pytest.raises(ValueError, match="decouples weight decay"):
        spec.check(torch.optim.Adam(torch.nn.Linear(2, 2).parameters(), weight_decay=0.1), "yours")


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, 0.79248, 1, 1, 1]),
        ("WarmupDecayLR", {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_max_lr": 2}, [0, 0, 2, 2, 1, 0, 0]),
        ("WarmupCosineLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1, 0.50005, 1e-4, 1e-4, 1e-4]),
        ("OneCycle", {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}, [1, 2, 3, 2, 1, 1, 1]),
        ("LRRangeTest", {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2}, [2, 3, 4, 5, 6, 7, 8]),
    ],
)
def test_schedules(name, params, expected):
    assert [SCHEDULES[name](**params)(done, 1.0) for done in range(7)] == pytest.approx(expected, rel=1e-5)


def test_the_loss_scale_has_hysteresis_and_a_floor_and_resumes():
    rule = LossScale(initial_scale_power=2, loss_scale_window=2, min_loss_scale=2)
    param = torch.nn.Parameter(torch.ones(1))
    optimizer, scaler, scales = torch.optim.SGD([param]), GradScaler("cpu", rule), []
    for overflows in [1, 1, 1, 0, 0, 0, 1, 1]:
        optimizer.zero_grad()
        scaler.scale(param.sum() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        state, scaler = scaler.state_dict(), GradScaler("cpu", rule)
        scaler.load_state_dict(state)
    assert scales == [4, 2, 2, 2, 2, 4, 4, 2]


def test_data_efficiency_becomes_our_techniques():
    lengths = RAMP | {"difficulty_type": "value", "clustering_type": "single_cluster"}
    config = curriculum(voc=BY_RARITY, seqlen_reshape=lengths)
    config["data_efficiency"] |= random_ltd(4, 16, 3, 4, random_ltd_layer_id=[1, 2])["data_efficiency"]
    translation = translated(config)
    warmup, order, _ = translation.build_techniques(TECHNIQUES, (), "")
    assert (warmup.mode, warmup.length(1)) == ("reshape", 8)
    assert (str(order.analysis), order.seed, order.difficulties(2)) == ("my analysis", 7, {"rare": 12})
    table = {"values": [4, 8, 12, 16], "until": [1, 2, 3]}
    assert translation.techniques["TokenDropping"].keywords == {"schedule": table, "layers": [1, 2], "seed": 7}
