"""Cross-entropy, alone or fused with the linear head before it."""
