"""Runs a Python program, and the ranks that it starts, on simulated GPUs. See docs/internals/simulated-gpu.md."""

import argparse
import os
import sys

from simulator import build


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="how many GPUs there are (default: 1)")
    parser.add_argument(
        "--lazy-loading",
        action="store_true",
        help="a kernel's first launch, and cudaFree, wait for the device and block other threads' CUDA calls",
    )
    parser.add_argument(
        "--delay",
        type=int,
        default=2000,
        metavar="MICROSECONDS",
        help="the longest of the random delays on streams, or 0 for none (default: 2000)",
    )
    parser.add_argument(
        "--no-kernels",
        action="store_true",
        help="drop every launch, which leaves the host's work and the allocator's, with meaningless values",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random delays (default: 0)")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")
    options = parser.parse_args()
    if not options.module and not options.script:
        parser.error("give a script, or -m and a module")
    if options.devices < 1 or options.delay < 0:
        parser.error("--devices must be at least 1, and --delay at least 0")
    return options


def prepended(variable, path):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def main():
    options = parse_arguments()
    if sys.platform != "linux":
        sys.exit("simulate.py: the simulator runs only on Linux.")
    try:
        runtime, aten = build.build(kernels=not options.no_kernels)
    except build.BuildError as error:
        sys.exit(f"simulate.py: {error}")
    # All that the simulator needs is in the environment, so every process that the program starts gets it too.
    os.environ.update(
        LD_PRELOAD=prepended("LD_PRELOAD", runtime),
        PYTHONPATH=prepended("PYTHONPATH", build.HERE.resolve() / "startup"),
        SPEED_SIMULATOR_ATEN=str(aten or ""),
        SPEED_SIMULATOR_CACHE=str(build.cache_folder()),
        SPEED_SIMULATOR_DEVICES=str(options.devices),
        SPEED_SIMULATOR_LAZY_LOADING=str(int(options.lazy_loading)),
        SPEED_SIMULATOR_DELAY=str(options.delay),
        SPEED_SIMULATOR_SEED=str(options.seed),
    )
    # argparse ends the module's arguments at a "--", and takes the rest for the script's.
    program = ["-m", *options.module, *options.script] if options.module else options.script
    os.execv(sys.executable, [sys.executable, *program])


if __name__ == "__main__":
    main()
