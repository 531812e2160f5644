"""`speed import-deepspeed`."""

import argparse

from speed_strategy.checkpoint.deepspeed import open_deepspeed
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.torch_file import write_torch_file
from speed_strategy.cli.common import locate, new_output, reporting
from speed_strategy.recipe.text import say


@reporting(OSError)
def main(arguments: argparse.Namespace) -> None:
    folder, out = locate(arguments.folder), new_output(arguments.out)
    checkpoint = open_deepspeed(folder, arguments.prefix, say)
    with replacing(out) as sink:
        write_torch_file(checkpoint, sink)
    say(f"Wrote {out}, at step {checkpoint.get('global_step')}")
