"""The option `cuda_graphs`: each repeated block's forward and backward pass as a CUDA graph."""

from speed_strategy.zero.graphs.block import GraphedBlock, GraphedBlocks

__all__ = ["GraphedBlock", "GraphedBlocks"]
