"""A fused head, and the lazy logits that it returns."""
