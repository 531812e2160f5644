"""The CPU, and what ranks and loader workers need of the host."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from speed_strategy.doctor.finding import FAIL, NOTE, OK, Finding, reason

_SHARED_MEMORY = "/dev/shm"
_ENOUGH = 2**30


def processor() -> Iterator[Finding]:
    threads = f"torch uses {torch.get_num_threads()} of {os.cpu_count()} threads"
    yield Finding(OK, "CPU", f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}; {threads}")


def shared_memory() -> Iterator[Finding]:
    if not os.path.isdir(_SHARED_MEMORY):
        return
    free = shutil.disk_usage(_SHARED_MEMORY).free
    detail = f"{free // 2**20:,} MiB free"
    if free >= _ENOUGH:
        yield Finding(OK, _SHARED_MEMORY, detail)
    else:
        fix = "start the container with --shm-size=8g, or run `mount -o remount,size=8G /dev/shm`"
        yield Finding(NOTE, _SHARED_MEMORY, f"{detail}, which DataLoader workers and NCCL may run out of", fix)


def collectives() -> Iterator[Finding]:
    if not (dist.is_available() and dist.is_gloo_available()):
        yield Finding(
            FAIL, "gloo", "this torch lacks it, so only one rank can train", "install one of torch's own wheels"
        )
        return
    try:
        _reduce_alone()
    except RuntimeError as error:
        fix = "set GLOO_SOCKET_IFNAME to a network interface of this host, or unset it"
        yield Finding(FAIL, "gloo", f"a process group doesn't start: {reason(error)}", fix)
    else:
        yield Finding(OK, "gloo", "a group of one rank starts and reduces")
    if dist.is_nccl_available():
        yield Finding(OK, "NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    elif torch.cuda.device_count() > 1:
        yield Finding(NOTE, "NCCL", "this torch lacks it, so GPUs use gloo, which is slower", "use Linux, or WSL 2")


def _reduce_alone() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store = dist.FileStore(os.path.join(folder, "store"), 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(seconds=30))
        try:
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
