"""The checks of `speed doctor`."""
