"""Each of our optimizers beside its oracle: torch's own class, or the paper's algorithm in plain torch."""

from functools import partial

import torch

from speed_strategy.ops import FusedAdagrad, FusedLAMB, FusedLion, FusedSGD
from support.models import MLP


class Plain(torch.optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, {"maximize": False} | defaults)

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for param in (param for param in group["params"] if param.grad is not None):
                    self.update(param, -param.grad if group["maximize"] else param.grad, self.state[param], **group)
        return loss


class Lion(Plain):
    def update(self, param, grad, state, lr, betas, weight_decay, **_):
        moment = state.setdefault("exp_avg", torch.zeros_like(param))
        param -= lr * ((betas[0] * moment + (1 - betas[0]) * grad).sign() + weight_decay * param)
        moment.mul_(betas[1]).add_(grad, alpha=1 - betas[1])


class Lamb(Plain):
    def update(self, param, grad, state, lr, betas, eps, weight_decay, always_adapt=False, **_):
        state["step"] = state.get("step", torch.tensor(0.0)) + 1
        first = state.setdefault("exp_avg", torch.zeros_like(param)).lerp_(grad, 1 - betas[0])
        second = state.setdefault("exp_avg_sq", torch.zeros_like(param)).lerp_(grad * grad, 1 - betas[1])
        first, second = (each / (1 - b ** state["step"].item()) for each, b in zip((first, second), betas, strict=True))
        direction = first / (second.sqrt() + eps) + weight_decay * param
        adapts = (weight_decay or always_adapt) and param.norm() > 0 and direction.norm() > 0
        param -= lr * (param.norm() / direction.norm() if adapts else 1) * direction


class Orthogonal(Plain):
    """A Muon for all parameters, as users write them, with state of every kind: it even counts its calls."""

    def __init__(self, params):
        super().__init__(params, lr=0.01, calls=0)

    def step(self, closure=None):
        loss = super().step(closure)
        for group in self.param_groups:
            group["calls"] += 1
        return loss

    def update(self, param, grad, state, lr, calls, **_):
        x = state.setdefault("momentum", torch.zeros_like(param)).lerp_(grad, 0.1)
        if param.ndim > 1:
            x = x.flatten(1) / (x.norm() + 1e-3)
            rows = state["rows"] = state.get("rows", 0) + x.norm(dim=1)
            state["grams"] = [gram := x @ x.T + state.get("grams", [0])[0] / 2]
            x = (1.5 * x - 0.25 * gram @ x) / (1 + rows[:, None])
        param -= lr / (1 + calls) * x.view(param.shape)


class Unknown(torch.optim.Adafactor):
    """The engine knows no subclass, so it steps this whole on every rank."""


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), weight_decay=0.1)


def unknown(model):
    return Unknown(model.parameters())


def pair(ours, oracle, **options):
    return partial(ours, **options), partial(oracle, **options)


# Those with an eps have one large enough for the order of summation not to matter.
PAIRS = {
    "SGD": pair(FusedSGD, torch.optim.SGD, lr=0.02, weight_decay=0.01),
    "SGD momentum": pair(FusedSGD, torch.optim.SGD, lr=0.02, momentum=0.9),
    "SGD Nesterov": pair(FusedSGD, torch.optim.SGD, lr=0.02, momentum=0.8, nesterov=True, weight_decay=0.01),
    "Adagrad": pair(
        FusedAdagrad, torch.optim.Adagrad, lr=0.02, lr_decay=0.1, weight_decay=0.01, initial_accumulator_value=0.1
    ),
    "Lion": pair(FusedLion, Lion, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1),
    "LAMB": pair(FusedLAMB, Lamb, lr=0.01, betas=(0.9, 0.99), eps=1e-4, weight_decay=0.1),
}


def grouped(make):
    """For a `Task`: two groups, of which one has no decay."""

    def optimizer(model):
        matrices = [param for param in model.parameters() if param.ndim > 1]
        rest = [param for param in model.parameters() if param.ndim <= 1]
        return make([{"params": matrices}, {"params": rest, "weight_decay": 0.0, "lr": 4e-3}])

    return optimizer


def off_the_ties():
    """Autocast rounds a tie to even and the split rounds it away from zero, so start from weights with none."""
    model = MLP()
    for param in model.parameters():
        param.data.view(torch.int32).bitwise_or_(1)
    return model
