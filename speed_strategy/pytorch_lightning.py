"""`speed_strategy.lightning`, for the standalone package `pytorch_lightning`."""

from speed_strategy._standalone import load_adapter

load_adapter("lightning", __name__)
