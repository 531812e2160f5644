from contextlib import closing

import pytest
import torch
from support.clocks import StoppedClock, phases
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy.lightning import Monitor
from speed_strategy.monitor import flops, timeline
from speed_strategy.monitor.meter import Meter, peak_memory
from speed_strategy.monitor.timeline import Phase
from speed_strategy.zero.profiling import waiting

CPU = torch.device("cpu")


def meter(readings, model=None, **options):
    defaults = {"every_n_steps": 1, "count_tokens": None, "flops_per_token": None, "peak_flops": None}
    run = {"device": CPU, "dtype": torch.float32, "world_size": 1, "report": readings.append}
    return closing(Meter(model=model or nn.Linear(2, 2), **run, **defaults | options))


def test_a_clock_that_never_moves_gives_no_rates_and_no_error(monkeypatch):
    StoppedClock(monkeypatch)
    with meter(readings := []) as running:
        running.enter(Phase.FORWARD)
        running.count(torch.ones(2, 3, dtype=torch.long))
        running.end_step(1)
    assert readings[0].metrics().keys().isdisjoint({"tokens_per_second", "mfu"})
    assert (readings[0].metrics()["step_ms"], readings[0].tokens, readings[0].peak_flops) == (0, 6, None)


def test_nested_waits_count_once_and_the_phase_goes_on(monkeypatch):
    clock = StoppedClock(monkeypatch)
    with meter(readings := [], peak_flops=1) as running:
        running.enter(Phase.BACKWARD)
        with waiting():
            clock.spend(1)
            with waiting():
                clock.spend(2)
            clock.spend(4)
        clock.spend(8)
        running.end_step(1)
    assert phases(readings[0]) == {"data": 0, "forward": 0, "backward": 8, "communication": 7, "optimizer": 0}


def test_steps_never_wait_for_a_device_that_lags(monkeypatch):
    clock, events, waited = StoppedClock(monkeypatch), [], []

    class Lagging(timeline.HostEvent):
        def __init__(self):
            super().__init__()
            self.done = False
            events.append(self)

        def query(self):
            return self.done

        def synchronize(self):
            waited.append(self)
            for event in events[: events.index(self) + 1]:
                event.done = True

        def elapsed_time(self, later):
            assert self.done and later.done, "CUDA refuses this"
            return super().elapsed_time(later)

    monkeypatch.setattr(timeline, "HostEvent", Lagging)
    with meter(readings := [], peak_flops=1) as running:
        for step in range(1, 6):
            running.enter(Phase.FORWARD)
            clock.spend(step)
            if step == 4:
                for event in events:
                    event.done = True
            running.end_step(step)
            assert [reading.step for reading in readings] == ([] if step < 4 else [1, 2, 3])
        assert not waited
        running.read()
    assert [phases(reading)["forward"] for reading in readings] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("batch", "options", "tokens"),
    [
        ((torch.ones(2, 5, dtype=torch.long), torch.ones(2)), {}, 10),
        ({"pixels": torch.ones(3, 1, 8, 8), "labels": torch.ones(3, dtype=torch.long)}, {}, 3),
        (["only", "text"], {}, 0),
        (torch.ones(3, 7, 4), {"count_tokens": lambda batch: batch[..., 0].sum()}, 21),
    ],
)
def test_what_counts_as_a_token(batch, options, tokens):
    with meter(readings := [], peak_flops=1, **options) as running:
        running.count(batch)
        running.end_step(1)
    assert readings[0].tokens == tokens


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_flops_are_those_that_torch_counts(family, frozen):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16} if family == "llama" else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), attn_implementation="eager")
    for name, weight in model.named_parameters():
        weight.requires_grad_(not (frozen and "mlp" in name))
    ids = torch.ones(3, 24, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    with meter(readings := [], model, peak_flops=1) as running:
        running.count({"input_ids": ids})
        running.end_step(1)
    # torch also counts the product that makes the rotary angles.
    assert readings[0].flops_per_token * ids.numel() == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_no_estimate_is_made_for_convolutions():
    assert flops.ModelFlops(nn.Sequential(nn.Conv2d(1, 1, 3), nn.Linear(2, 2))).per_token(0) is None


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA H200", 989), ("NVIDIA H200 NVL", 835),
        ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA L40S", 362), ("NVIDIA L4", 121), ("Tesla V100-PCIE-16GB", 112),
        ("NVIDIA RTX A1000", 0), ("NVIDIA T400", 0), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
    ],
)  # fmt: skip
def test_a_gpu_is_known_by_whole_words_of_its_name(name, teraflops):
    assert flops.listed_peak(name, torch.bfloat16) == (teraflops * 1e12 or None)


def test_fp32_has_the_tf32_peak_only_where_that_is_allowed():
    assert flops.listed_peak("NVIDIA A100", torch.float32) == 19.5e12
    torch.set_float32_matmul_precision("high")
    try:
        assert flops.listed_peak("NVIDIA A100", torch.float32) == 156e12
    finally:
        torch.set_float32_matmul_precision("highest")


def test_measuring_a_cpu_draws_no_random_numbers():
    before = torch.get_rng_state()
    assert flops.device_peak(CPU, torch.bfloat16) > 0
    assert torch.equal(torch.get_rng_state(), before)


def test_peak_memory_is_in_bytes():
    import psutil

    assert 0.9 * psutil.Process().memory_info().rss < peak_memory(CPU) < psutil.virtual_memory().total


@pytest.mark.parametrize("options", [{"every_n_steps": 0}, {"peak_flops": "a lot"}, {"count_tokens": 512}])
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Monitor(**options)
