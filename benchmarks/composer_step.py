"""Times whole training steps of a Llama under Composer, with and without Speed, and records peak memory.

It takes training_step.py's model, measurements and table. Each contender runs in processes of its own, in turn.
"""

import json
import os
import sys
from types import SimpleNamespace
from typing import Any

import training_step

CONTENDERS = {
    "ddp": None,
    "speed": {},
    "speed_stage_1": {"stage": 1},
    "speed_stage_3": {"stage": 3},
    "speed_unfused": {"fuse": False},
    "speed_stage_3_offload_nvme": {"stage": 3, "offload_optimizer": True, "offload_parameters": True, "nvme_path": "."},
}


def one_rank(options: Any) -> None:
    import composer
    import torch.distributed as dist
    from composer.algorithms import GradientClipping
    from composer.models import HuggingFaceModel
    from composer.optim import DecoupledAdamW
    from training_step_rank import Run, cap_memory

    from speed_strategy.composer import Speed

    class Clock(composer.Callback):
        def batch_end(self, state: composer.State, logger: composer.Logger) -> None:
            run.end_step(state.loss)

    def build() -> HuggingFaceModel:
        return HuggingFaceModel(run.build())

    cap_memory(options)
    os.environ.setdefault("NODE_RANK", "0")
    run, chosen = Run(options), CONTENDERS[options.contender]
    speed = [] if chosen is None else [Speed(**chosen)]
    model = speed[0].build(build) if speed and speed[0].config.stage == 3 else build()
    steps = run.batches.view(run.steps, -1, options.tokens)
    trainer = composer.Trainer(
        model=model,
        algorithms=[*speed, GradientClipping("norm", 1.0)],
        optimizers=DecoupledAdamW(model.parameters(), 3e-4),
        train_dataloader=[{"input_ids": tokens, "labels": tokens} for tokens in steps],
        max_duration=f"{run.steps}ba",
        device_train_microbatch_size=options.sequences,
        device="gpu" if options.device == "cuda" else "cpu",
        precision="fp32" if options.precision == "32-true" else "amp_bf16",
        callbacks=[Clock()],
        progress_bar=False,
        seed=0,
    )
    trainer.fit()
    run.report()
    trainer.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        one_rank(SimpleNamespace(**json.loads(sys.argv[1])))
    else:
        parser = training_step.make_parser(__doc__, f"any of: {', '.join(CONTENDERS)}")
        # Composer has no mixed precision on a CPU.
        parser.set_defaults(contenders=["ddp", "speed", "speed_stage_3"], precision="32-true")
        training_step.compare_all(parser.parse_args(), __file__)
