"""The simulated GPU shows the faults that it is there to find."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from gpu.simulator import probes
from support.fitting import assert_close, oracle
from support.gpus import GpuMLP, accelerator, needs_simulator, on_gpus, prepared
from support.ranks import outcomes_on_ranks, rank
from support.weaving import batch, launched, set_up, speed, train
from torch import nn
from torch.backends.mkldnn import flags as onednn_flags

from speed_strategy.zero.comm.streams import Arrival, AsyncWork

SIMULATE = Path(__file__).with_name("simulate.py")


def simulated(test):
    return pytest.mark.gpu(needs_simulator(test))


def taken_out(owner, name, caller):
    """The method does nothing when this function of the engine calls it."""
    method = getattr(owner, name)

    def unless_from_the_caller(*args):
        return None if sys._getframe(1).f_code is caller.__code__ else method(*args)

    return patch.object(owner, name, unless_from_the_caller)


def assert_needs(call, script, mode):
    """The script gives DDP's result, and another one when the call is taken out."""

    def result(strategy):
        return script(launched(strategy, accelerator=accelerator()))

    # The first launch of a kernel would wait for a stream that the script has stalled.
    with probes.lazy_loading(False):
        expected = result(oracle())
        assert_close(result(speed(mode)), expected)
        with taken_out(*call):
            broken = result(speed(mode))
    with pytest.raises(AssertionError, match="not close"):
        assert_close(broken, expected)


@simulated
def test_the_engine_fails_without_its_wait_for_a_collective():
    def step_with_late_collectives(fabric):
        model, optimizer = set_up(fabric, GpuMLP)
        train(fabric, model, optimizer, range(2))
        loss = model(*batch(model, 2))
        with probes.stalled_collectives():
            fabric.backward(loss)
            optimizer.step()
            # A stream that waits for the collectives can't get to its end, so this must give up.
            deadline = time.monotonic() + 2
            while not torch.cuda.current_stream().query() and time.monotonic() < deadline:
                time.sleep(0.01)
        return model(*batch(model, 3)).item()

    on_gpus("nccl", lambda: assert_needs((dist.Work, "wait", AsyncWork.advance), step_with_late_collectives, "speed"))


class EndsOnASideStream(nn.Module):
    """The engine gathers the last layer's weight ahead, into memory that belongs to the main stream."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(33, 33), nn.Linear(33, 33)

    def forward(self, inputs, side):
        if inputs is None:
            return None
        hidden = self.first(inputs)
        side.wait_stream(torch.cuda.current_stream())
        hidden.record_stream(side)
        with torch.cuda.stream(side):
            return self.last(hidden)


def overwrite_free_memory():
    free = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    taken = [torch.full((512,), torch.nan, device="cuda") for _ in range(free // 2048)]
    torch.cuda.current_stream().synchronize()
    return taken


@simulated
def test_the_engine_fails_without_its_record_stream():
    def forward_on_a_late_stream(fabric):
        model, _ = set_up(fabric, EndsOnASideStream)
        inputs, side = torch.ones(4, 33, device=fabric.device), torch.cuda.Stream()
        with probes.stalled(side):
            output = model(inputs, side)
            model(None, side)  # The engine lets go of gathered weights when the next pass begins.
            overwrite_free_memory()
        side.synchronize()
        return output.detach().cpu()

    call = torch.Tensor, "record_stream", Arrival.get
    on_gpus("one", lambda: assert_needs(call, forward_on_a_late_stream, "stage 3, all in a file"))


@simulated
def test_collectives_that_do_not_match_end_the_ranks_with_an_error(tmp_path):
    def run():
        with open(tmp_path / "errors", "a") as errors:
            os.dup2(errors.fileno(), 2)
        dist.all_reduce(torch.ones(3 + rank(), device="cuda"))

    assert outcomes_on_ranks(2, lambda: prepared(run, 2), backend="nccl") == [(False, "died with status 70")] * 2
    assert re.search(r"has called all_reduce of \d .*, but rank \d has called", (tmp_path / "errors").read_text())


@simulated
def test_loading_a_kernel_waits_for_the_device_and_blocks_other_threads():
    def run():
        tensor = torch.ones(1, device="cuda").neg_()
        with ThreadPoolExecutor(2) as threads, probes.lazy_loading(True), probes.recording() as log:
            with probes.stalled(torch.cuda.Stream()):
                tensor.neg_()  # This kernel is loaded already.
                loading = threads.submit(tensor.abs_)
                while not log.waits:
                    time.sleep(0.01)
                assert not wait([loading, other := threads.submit(tensor.neg_)], timeout=0.3).done
            assert loading.result() is other.result()

    on_gpus("one", run)


@simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_queued_kernel_does_not_depend_on_whether_the_host_uses_onednn(dtype):
    def run():
        input = torch.cat([torch.tensor([torch.inf]), torch.linspace(-5, 5, 99)]).to("cuda", dtype).requires_grad_()
        results = []
        for enabled in (False, True):
            with onednn_flags(enabled=enabled, allow_tf32=None):
                output = nn.functional.gelu(input)
                (grad,) = torch.autograd.grad(output, input, torch.ones_like(input))
                results.append(torch.cat([output, grad[1:]]).cpu())
        assert results[0][0] == torch.inf and torch.equal(*results)

    on_gpus("one", run)


def simulate(*arguments):
    return subprocess.run([sys.executable, SIMULATE, *arguments], capture_output=True, text=True, timeout=240)


@simulated
def test_a_script_gets_its_arguments_the_devices_and_lazy_loading(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch\n"
        "torch.cuda._sleep(10**9)\n"
        "slept = torch.cuda.current_stream().record_event()\n"
        "torch.ones(1, device='cuda')\n"
        "print(sys.argv[1:], torch.cuda.device_count(), slept.query())\n"
        "sys.exit(5)\n"
    )
    result = simulate("--devices", "3", "--lazy-loading", tmp_path / "script.py", "--devices", "7")
    assert (result.returncode, result.stdout) == (5, "['--devices', '7'] 3 True\n"), result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a script, or -m and a module"),
        (["-m"], "give a script, or -m and a module"),
        (["--devices", "0", "script.py"], "--devices must be at least 1"),
        (["--delay", "-1", "script.py"], "--delay at least 0"),
    ],
)
def test_a_wrong_command_line_is_refused(arguments, message):
    result = simulate(*arguments)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="needs a CPU build of torch on Linux")
def test_a_cpu_build_of_torch_is_refused():
    result = simulate("-m", "this")
    assert (result.returncode, result.stdout) == (1, "") and "needs a CUDA build of torch" in result.stderr
