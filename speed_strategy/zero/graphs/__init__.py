"""Implements the option `cuda_graphs`: each repeated block's forward and backward pass runs as a CUDA graph."""

from speed_strategy.zero.graphs.block import GraphedBlocks

__all__ = ["GraphedBlocks"]
