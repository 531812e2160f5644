"""Each of our optimizers beside its oracle: torch's own class, or the paper's algorithm in plain torch."""

from functools import partial

import torch

from speed_strategy.ops import FusedAdagrad, FusedLion, FusedSGD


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
}


def grouped(make):
    """For a `Task`: two groups, of which one has no decay."""

    def optimizer(model):
        matrices = [param for param in model.parameters() if param.ndim > 1]
        rest = [param for param in model.parameters() if param.ndim <= 1]
        return make([{"params": matrices}, {"params": rest, "weight_decay": 0.0, "lr": 4e-3}])

    return optimizer
