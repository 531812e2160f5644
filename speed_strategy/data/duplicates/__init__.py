"""How the duplicate metrics of `speed_strategy.data.metrics` hash samples, and find those that are alike."""
