"""Lets torch.compile work on split and sharded weights.

Dynamo traces such a weight as an ordinary parameter (`dynamo`). Its graph is cut into pieces, one for each unit whose
weights it uses (`cuts`), and the user's backend compiles each piece (`pieces`). A piece takes a weight as an ordinary
tensor, in 16 bits where autocast would cast it (`uses`), which is fetched just before the piece runs (`weights`).

So the compiler never meets a stand-in or a collective. Between the pieces, all-gathers, saved-tensor hooks and gradient
reductions work as they do in eager mode.
"""

from speed_strategy.zero.compiling.dynamo import prepare_dynamo
from speed_strategy.zero.compiling.weights import KnownWeights

__all__ = ["KnownWeights", "prepare_dynamo"]
