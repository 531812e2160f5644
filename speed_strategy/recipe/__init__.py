"""Training from a YAML recipe. Its public surface is the `speed` command and the recipe keys."""
