"""Cross-entropy, log-probabilities and KL divergence, alone or fused with the linear head before them."""
