"""Measures a CPU core's multiply-add peak, with the system's C++ compiler."""

import os
import subprocess
import tempfile
from pathlib import Path


def core_peak(bf16: bool, busy_cores: int) -> float:
    """FLOP/s of one core, while so many work, since they may share a clock or a power limit."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_suffix(".cpp")
        flags = ["-O3", "-std=c++17", "-march=native", "-ffp-contract=fast"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        command = [str(program), "bf16" if bf16 else "fp32"]
        runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(busy_cores)]
        return sum(float(run.communicate()[0]) for run in runs) / busy_cores


if __name__ == "__main__":
    for name in ("fp32", "bf16"):
        print(f"{name}: {core_peak(name == 'bf16', 1) / 1e9:.0f} GFLOP/s")
