"""Parameters that are reduced, stepped and gathered together."""

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.gradients import Gradients, ShardedGradients
from speed_strategy.zero.layout import Layout
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.plan import BucketPlan
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.weights import Weights


class Bucket:
    def __init__(self, plan: BucketPlan, config: SpeedConfig, ranks: Ranks, peers: Peers) -> None:
        self.optimizer = plan.optimizer
        self.layout = layout = Layout([param.numel() for param in plan.params.values()], ranks.size)
        self.slots = [Slot(name, param, layout, i, ranks.rank) for i, (name, param) in enumerate(plan.params.items())]
        self.weights = Weights(self.slots, layout, ranks, peers)
        self.gradients = (
            ShardedGradients(self.slots, layout, ranks, peers, keep_buffer=config.stage == 1)
            if ranks.size > 1
            else Gradients(self.slots)
        )
