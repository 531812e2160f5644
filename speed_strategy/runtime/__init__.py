"""One run, for any trainer."""
