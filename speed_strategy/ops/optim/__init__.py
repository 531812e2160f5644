"""The fused optimizers, and the reductions over their gradients."""
