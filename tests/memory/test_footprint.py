"""Estimates against the tensors that a fit really allocates, counted from the allocator's own records."""

import sys
from functools import partial

import pytest
import torch
from support.fitting import fit
from support.marking import Marked, marked_peak
from torch import nn
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from speed_strategy import SpeedStrategy
from speed_strategy.config import SpeedConfig
from speed_strategy.memory.footprint import Estimator
from speed_strategy.memory.workload import Steps, Workload
from speed_strategy.ops import FusedAdamW8bit
from speed_strategy.ops.products import kernels

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 512}


class Language(nn.Module):
    def __init__(self, kind="llama", frozen=False, **options):
        super().__init__()
        if kind != "gpt2":
            options |= {"intermediate_size": 192, "num_key_value_heads": 2}
        self.inner = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **options))
        for name, param in self.named_parameters():
            param.requires_grad_(not frozen or "q_proj" in name)

    def batch(self, generator):
        return (torch.randint(512, (4, 48), generator=generator),)

    def forward(self, ids):
        return self.inner(input_ids=ids, labels=ids, use_cache=False).loss


class Convolutional(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(8))
        )

    def batch(self, generator):
        return (torch.randn(8, 32, 16, 16, generator=generator),)

    def forward(self, images):
        return super().forward(images).square().mean()


@pytest.fixture(autouse=True)
def _one_thread():
    """oneDNN's bf16 products take a buffer for each thread, which the estimate counts apart from tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def trained_by(kind):
    return lambda model: kind([param for param in model.parameters() if param.requires_grad])


def allocated(model, optimizer, precision, micro_batches, options):
    """The peak of live tensor memory in the second step."""
    # The estimate counts our products' workspace among the libraries' buffers, so it is made before the count starts.
    kernels._workspace.resize(kernels._KEPT_BYTES)
    with profile(profile_memory=True) as profiler:
        task = Marked(model, trained_by(optimizer))
        fit(task, SpeedStrategy(**options), max_steps=2, precision=precision, accumulate_grad_batches=micro_batches)
    return marked_peak(profiler)


def test_the_count_leaves_out_what_an_earlier_profiler_saw():
    case = (Convolutional, torch.optim.SGD, "32-true", 1, {})
    expected = allocated(*case)
    with profile(profile_memory=True):
        earlier = [torch.empty(2**24)]
    assert allocated(lambda: earlier.clear() or Convolutional(), *case[1:]) == expected > 0


def estimate(model=Language, optimizer=torch.optim.AdamW, precision="32-true", fit=(), **options):
    with torch.device("meta"):
        model = model()
    given = {"device": torch.device("cpu"), "autocast_dtype": torch.bfloat16 if precision == "bf16-mixed" else None}
    steps = Steps(model, "a batch", lambda model: model(*model.batch(torch.Generator())))
    workload = Workload(model=model, optimizers=[trained_by(optimizer)(model)], steps=steps, **given | dict(fit))
    return Estimator(workload).footprint(SpeedConfig(**options))


@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "micro_batches", "options"),
    [
        (Language, torch.optim.AdamW, "32-true", 1, {}),
        (Language, torch.optim.RMSprop, "32-true", 1, {"fuse": False}),
        (Language, FusedAdamW8bit, "bf16-mixed", 2, {"activation_checkpointing": True}),
        (partial(Language, frozen=True), torch.optim.AdamW, "bf16-mixed", 1, {}),
        (partial(Language, "gpt2"), torch.optim.SGD, "32-true", 1, {}),
        (partial(Language, "mixtral", num_local_experts=4), torch.optim.AdamW, "32-true", 1, {}),
        (Convolutional, torch.optim.Adafactor, "32-true", 1, {}),
    ],
)
def test_the_estimate_is_what_a_step_allocates(model, optimizer, precision, micro_batches, options):
    estimated = estimate(model, optimizer, precision, {"accumulates": micro_batches > 1}, **options).tensors
    assert estimated == pytest.approx(allocated(model, optimizer, precision, micro_batches, options), rel=0.1)


def stack():
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(64)))


@pytest.mark.parametrize(
    ("options", "on_device", "elsewhere"),
    [
        ({}, 2 + 14 / 8, 0),
        ({"param_dtype": "fp32"}, 4 + 12 / 8, 0),
        ({"shard_size": 2}, 2 + 14 / 2, 0),
        ({"stage": 3}, 16 / 8, 0),
        ({"offload_optimizer": True, "nvme_path": "."}, 2 + 4 / 8, 10 / 8),
        ({"stage": 3, "offload_optimizer": True, "offload_parameters": True, "nvme_path": "."}, 0, 16 / 8),
    ],
)
def test_state_on_eight_gpus_is_what_the_manual_promises(options, on_device, elsewhere):
    with torch.device("meta"):
        model = stack()
    gpus = {"device": torch.device("cuda"), "world_size": 8, "autocast_dtype": torch.bfloat16}
    workload = Workload(model=model, optimizers=[torch.optim.AdamW(model.parameters())], **gpus)
    footprint = Estimator(workload).footprint(SpeedConfig(**options))
    assert (footprint.state, footprint.disk) == (on_device * 2**28, elsewhere * 2**28)


def on_sixteen_gpus(local_ranks, **options):
    with torch.device("meta"):
        model = stack()
    gpus = {"device": torch.device("cuda"), "world_size": 16, "autocast_dtype": torch.bfloat16}
    workload = Workload(
        model=model, optimizers=[torch.optim.AdamW(model.parameters())], local_ranks=local_ranks, **gpus
    )
    return Estimator(workload).footprint(SpeedConfig(**options))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared memory")
def test_the_ranks_of_a_host_divide_what_a_fit_leaves_there():
    assert [on_sixteen_gpus(local).host for local in (1, 2, 4)] == [16 * 2**28, 8 * 2**28, 4 * 2**28]
    assert on_sixteen_gpus(4, shard_size=2).host == 8 * 2**28


def test_stage_1_keeps_fp32_gradients_between_hosts_of_many_gpus():
    one_host, two_hosts = (on_sixteen_gpus(local, stage=1, bucket_size=2**21).training for local in (16, 8))
    # A reduce-scatter receives less than an all-to-all.
    assert 1.9 * 2**28 < two_hosts - one_host <= 2 * 2**28


def test_a_gpu_keeps_no_attention_weights_for_dropout():
    gpu = {"device": torch.device("cuda")}
    dropping, plain = partial(Language, attention_dropout=0.1), Language
    assert estimate(dropping).tensors > 1.1 * estimate(plain).tensors
    assert estimate(dropping, fit=gpu, fuse=False).tensors == estimate(plain, fit=gpu, fuse=False).tensors
    gpt2 = partial(estimate, partial(Language, "gpt2"), fit=gpu)
    assert gpt2(activation_checkpointing=True).tensors < gpt2().tensors


def test_summing_micro_batches_locally_holds_whole_gradients_and_kept_weights_stay():
    ranks = {"world_size": 4, "accumulates": True}
    weights = sum(param.nbytes for param in Language().parameters())
    summed, reduced = (estimate(fit=ranks, accumulate_locally=each, bucket_size=1).tensors for each in (True, False))
    assert 0.7 * weights < summed - reduced <= 1.01 * weights
    sharded = partial(estimate, fit=ranks, stage=3, min_sharded_size=1, bucket_size=1)
    assert 0.6 * weights < sharded(keep_gathered=True).tensors - sharded().tensors < weights


def test_replicas_keep_more_reductions_under_way():
    with torch.device("meta"):
        model = stack()
    fit = partial(Workload, model=model, optimizers=[torch.optim.AdamW(model.parameters())], device=torch.device("cpu"))
    alone, replicas = (Estimator(fit(world_size=n)).footprint(SpeedConfig(shard_size=2)).tensors for n in (2, 4))
    # One more bucket in shared memory, and two shares on their way to the other replica.
    assert replicas - alone == (1 + 2 / 2) * model[0].weight.nbytes
