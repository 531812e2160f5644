"""Frozen weights in 4 or 8 bits: their format, the layers that hold them, and how a model gets them."""
