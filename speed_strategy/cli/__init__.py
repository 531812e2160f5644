"""The `speed` command. `main` parses the command line, and each subcommand is the `main` of its own file."""
