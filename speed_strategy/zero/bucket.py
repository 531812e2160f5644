"""Parameters that are reduced, stepped and gathered together."""

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.collectives import Ranks
from speed_strategy.zero.gatherer import Gatherer
from speed_strategy.zero.gradients import Gradients, ShardedGradients
from speed_strategy.zero.layout import Layout
from speed_strategy.zero.peers import Peers
from speed_strategy.zero.placement import Placement
from speed_strategy.zero.plan import BucketPlan
from speed_strategy.zero.sharded_weights import ShardedWeights
from speed_strategy.zero.slot import Slot
from speed_strategy.zero.weights import Weights


class Bucket:
    def __init__(
        self,
        plan: BucketPlan,
        config: SpeedConfig,
        ranks: Ranks,
        peers: Peers,
        placement: Placement,
        gatherer: Gatherer | None,
    ) -> None:
        self.optimizer, self.trained = plan.optimizer, plan.trained
        self.layout = layout = Layout([param.numel() for param in plan.params.values()], ranks.size)
        self.slots = [
            Slot(name, param, layout, index, ranks.rank, ranks.device if plan.sharded else param.device)
            for index, (name, param) in enumerate(plan.params.items())
        ]
        self.weights = (
            ShardedWeights(self.slots, layout, ranks, peers, placement, gatherer, plan.unit)
            if gatherer is not None and plan.sharded
            else Weights(self.slots, layout, ranks, peers, placement)
        )
        self.gradients = (
            ShardedGradients(self.slots, layout, ranks, peers, placement, keep_buffer=config.stage == 1)
            if plan.trained and (ranks.world > 1 or gatherer is not None)
            else Gradients(self.slots)
        )
