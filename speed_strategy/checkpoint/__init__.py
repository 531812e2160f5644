"""Checkpoint files and folders: their formats, and how they are replaced safely."""
