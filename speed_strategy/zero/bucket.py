"""A bucket is a group of parameters that are reduced, stepped and gathered together."""

from speed_strategy.config import SpeedConfig
from speed_strategy.zero.comm.groups import ProcessGroups
from speed_strategy.zero.comm.shard_server import ShardServer
from speed_strategy.zero.grads.gradients import Gradients, ShardedGradients
from speed_strategy.zero.layout import Layout, ParamInfo
from speed_strategy.zero.offload.placement import Placement
from speed_strategy.zero.params.prefetch import Gatherer
from speed_strategy.zero.params.replicated import Weights
from speed_strategy.zero.params.sharded import ShardedWeights
from speed_strategy.zero.plan import BucketPlan


class Bucket:
    def __init__(
        self,
        plan: BucketPlan,
        config: SpeedConfig,
        ranks: ProcessGroups,
        shard_server: ShardServer,
        placement: Placement,
        gatherer: Gatherer | None,
    ) -> None:
        self.optimizer, self.trained, self.splits = plan.optimizer, plan.trained, plan.split
        self.layout = layout = Layout([param.numel() for param in plan.params.values()], ranks.size)
        self.infos = [
            ParamInfo(name, param, layout, index, ranks.rank, ranks.device if plan.sharded else param.device)
            for index, (name, param) in enumerate(plan.params.items())
        ]
        self.weights = (
            ShardedWeights(self.infos, layout, ranks, shard_server, placement, gatherer, plan.unit)
            if gatherer is not None and plan.sharded
            else Weights(self.infos, layout, ranks, shard_server, placement)
        )
        self.gradients = (
            ShardedGradients(self.infos, layout, ranks, shard_server, placement, keep_buffer=config.stage == 1)
            if plan.trained and (ranks.world > 1 or gatherer is not None)
            else Gradients(self.infos)
        )
