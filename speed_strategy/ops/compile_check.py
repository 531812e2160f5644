"""Compile every CUDA kernel, in its listed variants. Needs cuda-bindings and NVRTC, but no GPU.

python -m speed_strategy.ops.compile_check [sm_80 sm_90 ...]
"""

import argparse
import re
import sys
from collections.abc import Sequence

from speed_strategy.ops.core.verification import all_ops
from speed_strategy.ops.native.interface import KernelError, template_arguments
from speed_strategy.ops.native.source import Source


def compile_strictly(source: Source, architecture: str) -> int:
    """Compile, treating a warning or any use of local memory as an error. Returns the most registers a kernel uses."""
    from speed_strategy.ops.native.driver import compile_cubin

    _, log = compile_cubin(source, architecture, ["--ptxas-options=-v"])
    if "warning" in log:
        raise KernelError(f"NVRTC warns:\n{log}")
    # Local memory is as slow as global memory: a table copied there, or spilled registers, would cost bandwidth.
    if re.search(r"[1-9]\d* bytes (stack frame|spill)", log):
        raise KernelError(f"a kernel uses local memory:\n{log}")
    return max(int(count) for count in re.findall(r"Used (\d+) registers", log))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m speed_strategy.ops.compile_check", description=__doc__)
    parser.add_argument("architectures", nargs="*", default=["sm_80", "sm_90"])
    architectures = parser.parse_args(arguments).architectures

    kernels = [(op.name, variant) for op in all_ops() for variant in (*op.variants, *op.cuda.samples)]

    failures = 0
    for name, variant in kernels:
        for architecture in architectures:
            try:
                outcome = f"{compile_strictly(Source.read(name, variant), architecture)} registers"
            except ImportError as error:
                print(f"The check needs cuda-bindings ({error}). Install speed-strategy[cuda12] or [cuda13].")
                return 1
            except KernelError as error:
                outcome = f"FAILED: {error}"
                failures += 1
            print(f"{name}<{', '.join(template_arguments(variant))}> {architecture}: {outcome}")
    total = len(kernels) * len(architectures)
    print(f"{total - failures} of {total} compiled.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
