"""From a recipe's YAML and overrides to a validated `Recipe`."""
