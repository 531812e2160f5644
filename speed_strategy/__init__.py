"""ZeRO partitioning and fused kernels for PyTorch Lightning."""
