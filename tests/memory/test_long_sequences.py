from functools import partial

import pytest
import torch
from support.fitting import Task, fit
from support.long_sequences import LongLlama
from support.marking import Marked, marked_peak
from torch.profiler import profile

from speed_strategy import SpeedStrategy
from speed_strategy.config import SpeedConfig
from speed_strategy.memory.footprint import Estimator
from speed_strategy.memory.workload import Steps, Workload
from speed_strategy.ops.products import kernels

MODEL = partial(LongLlama, length=512, layers=6)
BOTH = {"activation_checkpointing": True, "tile_mlps": 128, "offload_activations": True}


def step(model):
    return model(*model.batch(torch.Generator()))


def estimate(device="cpu", length=512, **options):
    with torch.device("meta"):
        model = MODEL(length=length)
    optimizers, steps = [torch.optim.AdamW(model.parameters())], Steps(model, "a batch", step)
    workload = Workload(model=model, optimizers=optimizers, steps=steps, device=torch.device(device))
    return Estimator(workload).footprint(SpeedConfig(**options))


@pytest.mark.parametrize("options", [{"tile_mlps": 128}, BOTH | {"nvme_path": "."}], ids=["tiles", "both"])
def test_the_estimate_is_what_a_step_allocates(options):
    kernels._workspace.resize(kernels._KEPT_BYTES)
    with profile(profile_memory=True) as profiler:
        fit(Marked(MODEL, lambda model: torch.optim.AdamW(model.parameters())), SpeedStrategy(**options), max_steps=2)
    assert estimate(**options).tensors == pytest.approx(marked_peak(profiler), rel=0.1)


def test_offloaded_activations_count_on_the_host_or_on_the_disk():
    on_gpu, size = partial(estimate, "cuda", 2**15, **BOTH | {"tile_mlps": 2**14}), 2 * 2**15 * 32 * 4
    kept, on_host, on_disk = on_gpu(offload_activations=False), on_gpu(), on_gpu(nvme_path=".")
    # Besides the blocks' inputs, the rotary angles go out once.
    assert 6 * size <= on_host.host - kept.host == on_disk.disk <= 6.5 * size
    assert on_disk.host == kept.host
    # Backward holds the inputs of two of the six blocks.
    assert on_disk.training == on_host.training == pytest.approx(kept.training - 4 * size, abs=size / 4)


def test_auto_fits_with_both_options_where_it_would_not_without():
    def train(**options):
        task = Task(MODEL)
        Steps(task.model, "a batch", step).attach()
        limit = estimate(**BOTH, nvme_path=".").device / 0.89
        return fit(task, SpeedStrategy(stage="auto", memory_limit=int(limit), **options), max_steps=1)

    assert len(train(**BOTH, nvme_path=".").losses) == 1
    with pytest.raises(RuntimeError, match=r"(?s)no mode that fits.*tile_mlps and offload_activations"):
        train(activation_checkpointing=True)
