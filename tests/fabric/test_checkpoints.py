import copy

import pytest
import torch
from support.fitting import adamw, assert_close, oracle
from support.live_ranks import on_live_ranks
from support.models import MLP, ConvNet
from support.ranks import on_ranks, rank
from support.weaving import launched, set_up, speed, state_of, train

from speed_strategy import CheckpointError
from speed_strategy.ops import FusedAdamW8bit, FusedLAMB
from speed_strategy.zero.params.split_parameter import SplitParameter

SHARDED = {"checkpoint": "sharded"}


def trained(fabric, steps, source=None, target=None, kind=MLP, make_optimizer=adamw):
    model, optimizer = set_up(fabric, kind, make_optimizer)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if source:
        assert fabric.load(source, state) == {"note": "kept"}
    train(fabric, model, optimizer, range(state["step"], steps))
    if target:
        fabric.save(target, state | {"step": steps, "note": "kept"})
    result = copy.deepcopy((model.module, state_of(optimizer)))
    fabric.strategy.teardown()
    return result[0].state_dict(), result[1]


@pytest.mark.parametrize(
    ("mode", "options"), [("speed", {}), ("stage 3, all in a file", SHARDED | {"background_save": True})]
)
def test_resuming_changes_no_bit(mode, options, tmp_path):
    def check():
        def run(*args, **kwargs):
            return trained(launched(speed(mode, **options), precision="bf16-mixed"), *args, **kwargs)

        run(2, target=tmp_path / "saved")
        assert_close(run(4, source=tmp_path / "saved"), run(4), 0)

    on_live_ranks(2, check)
    assert (tmp_path / "saved").is_dir() == bool(options)


def test_checkpoints_move_between_ddp_stages_and_world_sizes(tmp_path):
    def on_two():
        def run(strategy, steps, source=None, target=None):
            return trained(
                launched(strategy), steps, source and tmp_path / source, target and tmp_path / target, ConvNet
            )

        run(oracle(), 1, target="ddp")
        run(speed("stage 3"), 2, "ddp", "single")
        saved = run(speed(**SHARDED), 3, "single", "folder")
        assert_close(run(oracle(), 3, "single"), saved)
        assert_close(run(oracle(), 3), saved)
        return saved

    saved = on_live_ranks(2, on_two)[0]
    assert_close(
        on_live_ranks(1, lambda: trained(launched(speed()), 3, tmp_path / "folder", kind=ConvNet))[0], saved, 0
    )
    assert type(torch.load(tmp_path / "single", weights_only=True)["model"]["layers.0.weight"]) is torch.Tensor


def test_sharded_state_is_matched_by_name_when_the_parameters_come_in_another_order(tmp_path):
    def check():
        def run(order, steps, source=None, target=None):
            make = lambda model: torch.optim.AdamW([*model.parameters()][::order], eps=1e-4)  # noqa: E731
            return trained(launched(speed(**SHARDED)), steps, source, target, MLP, make)[0]

        run(1, 2, target=tmp_path / "saved")
        assert_close(run(-1, 4, source=tmp_path / "saved"), run(1, 4))

    on_live_ranks(2, check)


OPTIMIZERS = {
    "Muon": lambda m: getattr(torch.optim, "Muon", torch.optim.Adafactor)(p for p in m.parameters() if p.ndim == 2),
    "LAMB": lambda m: FusedLAMB(m.parameters(), eps=1e-4),
    "8-bit AdamW": lambda m: FusedAdamW8bit(m.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_match_ddp_and_resume(name, tmp_path):
    def check():
        make = OPTIMIZERS[name]
        expected = trained(launched(oracle()), 3, make_optimizer=make)
        trained(launched(speed()), 1, None, tmp_path / "single", MLP, make)
        in_a_file = speed("stage 3, all in a file", **SHARDED)
        trained(launched(in_a_file), 2, tmp_path / "single", tmp_path / "folder", MLP, make)
        assert_close(trained(launched(speed("stage 3")), 3, tmp_path / "folder", None, MLP, make), expected)

    on_live_ranks(2, check)


def test_several_models_filters_and_raw_weights(tmp_path):
    def check():
        for options in ({}, SHARDED):
            fabric = launched(speed("stage 3", **options), precision="bf16-mixed")
            (first, optimizer), (second, _) = set_up(fabric), set_up(fabric)
            train(fabric, first, optimizer, range(1))
            expected = copy.deepcopy(first.module).state_dict()
            state = {"first": first, "part": second.module.first, "head": second}
            fabric.save(tmp_path / "saved", state, filter={"head": lambda name, _: name.startswith("head")})
            rest = fabric.load(tmp_path / "saved", {"first": second})
            assert isinstance(second.first.weight, SplitParameter)
            assert_close(copy.deepcopy(second.module).state_dict(), expected, 0)
            assert {key: set(value) for key, value in rest.items()} == {
                "part": {"weight", "bias"},
                "head": {"head.weight", "head.bias"},
            }
            fabric.strategy.teardown()

        torch.save(expected, raw := tmp_path / f"raw-{rank()}")
        fabric = launched(speed("stage 3"))
        with fabric.init_module(empty_init=True):
            model = MLP()
        model = fabric.setup_module(model)
        fabric.load_raw(raw, model)
        fabric.setup_optimizers(adamw(model))
        assert_close(copy.deepcopy(model.module).state_dict(), expected, 0)

    on_ranks(2, check)


def test_a_checkpoint_that_does_not_fit_raises_on_all_ranks(tmp_path):
    def check():
        fabric = launched(speed("stage 3"))
        model, optimizer = set_up(fabric)
        fabric.save(tmp_path / "0", {"model": model, "other": ConvNet()})
        with pytest.raises(FileNotFoundError if rank() else CheckpointError, match="not found"):
            fabric.load(tmp_path / str(rank()), {"model": model})
        with pytest.raises(KeyError, match="optimizer"):
            fabric.load(tmp_path / "0", {"optimizer": optimizer})
        with pytest.raises(RuntimeError, match="Missing key"):
            fabric.load(tmp_path / "0", {"other": model})
        assert all(loss.isfinite() for loss in train(fabric, model, optimizer, range(1)))

    on_ranks(2, check)
