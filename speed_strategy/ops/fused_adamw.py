"""AdamW as a torch optimizer on the fused kernel."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from speed_strategy.ops.adamw import AdamOptions
from speed_strategy.ops.fused_optimizer import FusedOptimizer


class FusedAdamW(FusedOptimizer):
    """`torch.optim.AdamW` in two passes over memory, clipping included, with no wait for the GPU.

    bf16 and fp16 parameters get fp32 master weights and moments. A step whose gradients aren't finite is skipped, and
    counted in `skipped_steps`. Gradients are only read: `.grad` is neither clipped nor unscaled.

    Args:
        params, lr, betas, eps, weight_decay, maximize: As for `torch.optim.AdamW`.
        decoupled_weight_decay: If false, decay is added to the gradient, as `torch.optim.Adam` does.
        max_grad_norm: Clip the 2-norm of all gradients together to this, as `clip_grad_norm_` does.
    """

    _rule = staticmethod(AdamOptions.from_group)
    _unsupported, _torch_class = ("amsgrad", "differentiable"), "torch.optim.AdamW"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            # torch's Adam looks these up in a state dict that it loads.
            "amsgrad": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "fused": None,
        }
        super().__init__(params, defaults, max_grad_norm)
