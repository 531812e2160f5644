"""The `speed` command, with a file for each subcommand."""
