"""`speed import-deepspeed`."""

import argparse

from speed_strategy.checkpoint.deepspeed import open_deepspeed
from speed_strategy.checkpoint.replacing import replacing
from speed_strategy.checkpoint.torch_file import write_torch_file
from speed_strategy.recipe.converting import locate, new_output, reporting, tell


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "import-deepspeed",
        help="turn a DeepSpeed checkpoint into one file to resume from",
        description="Turn a checkpoint of ZeRO stage 1, 2 or 3 into one file, with its weights and optimizer state.",
    )
    parser.add_argument("folder", metavar="FOLDER", help="the folder that DeepSpeed saved to, or one step's within it")
    parser.add_argument("out", metavar="OUT", help="the file to write, such as resume.ckpt")
    parser.add_argument(
        "--prefix",
        default="",
        help="put this before every name: `model.`, if your LightningModule keeps the network as self.model",
    )
    parser.set_defaults(handler=_import)


@reporting()
def _import(arguments: argparse.Namespace) -> None:
    folder, out = locate(arguments.folder), new_output(arguments.out)
    checkpoint = open_deepspeed(folder, arguments.prefix, tell)
    with replacing(out) as sink:
        write_torch_file(checkpoint, sink)
    tell(f"Wrote {out}, at step {checkpoint.get('global_step')}")
