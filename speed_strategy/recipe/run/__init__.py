"""What a run does on either trainer."""
