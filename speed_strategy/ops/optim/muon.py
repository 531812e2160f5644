"""Muon (Jordan et al., 2024) for a model's hidden matrices and AdamW for its other parameters, as one optimizer."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
# Position tables, adapters of embeddings, the biases of stacked experts and Mamba's decay rates have two dimensions.
_NO_LINEAR_MAP = re.compile(r"embed|token|bias|A_log")
# Tables, gains, and filters that the optimizer would take for a stack of matrices.
_LEFT_TO_ADAMW = (
    nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d,
    nn.ConvTranspose3d,
)  # fmt: skip


class MuonAdamW(Optimizer):
    """Steps the groups that have `use_muon=True` as `torch.optim.Muon` does, and the others as `torch.optim.AdamW`.

    For Muon, a tensor of four dimensions is a convolution's filter, with a row for each output channel. Any other is a
    stack of matrices in its last two dimensions, such as experts, which are orthogonalised one by one.

    Args:
        match_adamw: Gives Muon's updates the root mean square of AdamW's, 0.2, so that one `lr` suits both. Otherwise
            they are scaled by sqrt(max(1, rows / columns)), and want a rate near 0.02.
        bf16: Whether Muon iterates in bf16, which magnifies the last bits of a gradient. By default it does on a GPU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        match_adamw: bool = True,
        bf16: bool | None = None,
    ) -> None:
        if not (min(lr, eps, weight_decay) >= 0 and all(0 <= each < 1 for each in (momentum, *betas))):
            raise ValueError(
                f"lr={lr}, eps={eps} and weight_decay={weight_decay} must be 0 or more, and momentum={momentum} and "
                f"betas={betas} at least 0 and below 1."
            )
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"match_adamw": match_adamw, "bf16": bf16})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "use_muon" not in param_group:
            raise ValueError('Each group of MuonAdamW must say which rule it takes: {"params": ..., "use_muon": True}.')
        super().add_param_group(param_group)
        for param in param_group["params"] if param_group["use_muon"] else ():
            if param.ndim < 2 or param.is_complex():
                raise ValueError(
                    f"Muon needs real matrices, but got a {param.dtype} parameter of shape {tuple(param.shape)}. "
                    "Put it in a group with use_muon=False."
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # DeepSpeed's ranks keep whole matrices of momentum, which an import cuts as if they were shards.
        if any("match_adamw" not in group for group in state["param_groups"]):
            raise ValueError("The state is another optimizer's, such as DeepSpeed's Muon. Load the weights alone.")
        super().__setstate__(state)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` returned, if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if any(param.grad.is_sparse for param in params):
                    raise RuntimeError("MuonAdamW got a sparse gradient. Make the layer with sparse=False.")
                (self._muon if group["use_muon"] else self._adamw)(params, group)
        return loss

    def _muon(self, params: list[Any], group: Mapping[str, Any]) -> None:
        lr, momentum = float(group["lr"]), group["momentum"]
        for param in params:
            if "momentum_buffer" not in (state := self.state[param]):
                state["momentum_buffer"] = torch.zeros_like(param)
            average = state["momentum_buffer"].lerp_(param.grad, 1 - momentum)
            ahead = param.grad.lerp(average, momentum).reshape(_as_matrices(param.shape))
            in_bf16 = not param.is_cpu if group["bf16"] is None else group["bf16"]
            ahead = ahead.to(torch.bfloat16 if in_bf16 else torch.promote_types(param.dtype, torch.float32))
            rows, columns = ahead.shape[-2:]
            scale = 0.2 * math.sqrt(max(rows, columns)) if group["match_adamw"] else math.sqrt(max(1, rows / columns))
            param.mul_(1 - lr * group["weight_decay"])
            param.add_(_orthogonalised(ahead).reshape(param.shape), alpha=-lr * scale)

    def _adamw(self, params: list[Any], group: Mapping[str, Any]) -> None:
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        averages, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            params, [param.grad for param in params], averages, squares, [], steps,
            has_complex=any(param.is_complex() for param in params), amsgrad=False, maximize=False,
            beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
            lr=float(group["lr"]), weight_decay=group["weight_decay"],
        )  # fmt: skip


def _as_matrices(shape: torch.Size) -> tuple[int, ...]:
    return (shape[0], math.prod(shape[1:])) if len(shape) == 4 else tuple(shape)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring each singular value near 1. They multiply along the shorter side."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalised(matrices.mT).mT
    first, third, fifth = _QUINTIC
    x = matrices / torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x, add_product = (x, torch.addmm) if x.ndim == 2 else (x.flatten(0, -3), torch.baddbmm)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x.reshape(matrices.shape)


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights of linear maps, LoRA's factors and stacked experts among them, except for the head's.

    The head is what `get_output_embeddings` gives, or else the last linear layer.
    """
    modules = list(model.modules())
    getters = (getattr(module, "get_output_embeddings", None) for module in modules)
    heads = [head for get in getters if callable(get) and isinstance(head := get(), nn.Module)]
    last_linear = [module for module in modules if isinstance(module, nn.Linear)][-1:]
    others = [*(heads or last_linear), *(module for module in modules if isinstance(module, _LEFT_TO_ADAMW))]
    return {
        param
        for name, param in model.named_parameters()
        if param.ndim >= 2
        and min(_as_matrices(param.shape)[-2:]) > 1
        and not _NO_LINEAR_MAP.search(".".join(name.split(".")[-2:]))
    } - {param for module in others for param in module.parameters()}


def deepspeed_matrices(model: nn.Module) -> set[nn.Parameter]:
    """DeepSpeed goes by names alone, so it gives Muon an embedding such as GPT-2's `wte` too."""
    named = model.named_parameters()
    return {param for name, param in named if param.ndim >= 2 and not re.search("embed|lm_head", name.lower())}


def split_for_muon(params: Collection[nn.Parameter], matrices: set[nn.Parameter]) -> list[dict[str, Any]]:
    """A group for Muon and one for AdamW, unless either would be empty."""
    halves = {use: [param for param in params if (param in matrices) == use] for use in (True, False)}
    return [{"params": half, "use_muon": use} for use, half in halves.items() if half]
