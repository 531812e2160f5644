"""Reduces gradients during backward, and keeps each rank's shard of them."""
