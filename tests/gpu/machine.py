"""Prints, as JSON, the GPUs that a process finds and the copy of the package that it imports."""

import json
from pathlib import Path

import torch
from gpu.simulator import probes

import speed_strategy
from speed_strategy.ops.native import source
from speed_strategy.ops.native.cpu import CpuLibrary

CLONE = Path(__file__).resolve().parents[2]
PACKAGE = Path(speed_strategy.__file__).parent


def differing(folder, installed, *patterns):
    files = sorted(path.relative_to(CLONE / folder) for each in patterns for path in (CLONE / folder).glob(each))
    return [
        f"{folder}/{file.as_posix()}"
        for file in files
        if not (installed / file).exists() or (installed / file).read_bytes() != (CLONE / folder / file).read_bytes()
    ]


if __name__ == "__main__":
    stale = differing("speed_strategy", PACKAGE, "**/*.py") + differing("csrc", source.ROOT, "common/*", "cuda/*")
    machine = {
        "torch": torch.__version__,
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "simulated": bool(probes.active()),
        "package": str(PACKAGE),
        "cpu_kernels": CpuLibrary().description,
        "unlike_the_clone": stale,
    }
    print(json.dumps(machine))
