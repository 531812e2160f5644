"""A user's script, which ends without telling Fabric: launched.py OUTPUT START_METHOD ENDING"""

import sys
import time

import torch
from lightning.fabric import Fabric
from support.weaving import set_up, speed, train


def main(fabric, output, ending):
    torch.manual_seed(0)
    model, optimizer = set_up(fabric)
    train(fabric, model, optimizer, range(2))
    if ending == "destroy":
        torch.distributed.destroy_process_group()
    elif fabric.is_global_zero and ending == "late":
        time.sleep(1)
        torch.save(model.state_dict(), output)
    elif fabric.is_global_zero:
        fabric.barrier() if ending == "raise" else train(fabric, model, optimizer)
    elif ending == "raise":
        raise KeyError("the script has failed")
    elif ending == "exit":
        sys.exit(3)


if __name__ == "__main__":
    output, start_method, ending = sys.argv[1:]
    strategy = speed("stage 3", start_method=start_method)
    Fabric(strategy=strategy, accelerator="cpu", devices=2).launch(main, output, ending)
