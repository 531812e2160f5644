from torch import nn

from speed_strategy.fusion.patch import Fusion


def experts_fusion(module: nn.Module) -> Fusion | None:
    return None
