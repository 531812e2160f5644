"""Lion and LAMB on torch's multi-tensor ops: the baselines for optimizers that torch doesn't have."""

import torch
from torch import Tensor


class ForeachLion:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.moments = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def step(self) -> None:
        grads = [parameter.grad for parameter in self.parameters]
        directions = torch._foreach_lerp(self.moments, grads, 0.1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(self.parameters, directions, alpha=-1e-4)
        torch._foreach_lerp_(self.moments, grads, 0.01)


class ForeachLAMB:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.steps = parameters, 0
        self.first, self.second = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        grads, root = [parameter.grad for parameter in self.parameters], (1 - 0.999**self.steps) ** 0.5
        torch._foreach_lerp_(self.first, grads, 0.1)
        torch._foreach_mul_(self.second, 0.999)
        torch._foreach_addcmul_(self.second, grads, grads, 0.001)
        denominators = torch._foreach_sqrt(self.second)
        torch._foreach_add_(denominators, 1e-6 * root)
        directions = torch._foreach_mul(self.parameters, 0.01)
        torch._foreach_addcdiv_(directions, self.first, denominators, root / (1 - 0.9**self.steps))
        ratios = torch._foreach_div(torch._foreach_norm(self.parameters), torch._foreach_norm(directions))
        torch._foreach_addcmul_(self.parameters, directions, ratios, -1e-3)
