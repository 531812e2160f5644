"""The `speed` command. Its public surface is the command line and the recipe keys, in docs/recipes.md."""
