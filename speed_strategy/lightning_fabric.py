"""`speed_strategy.fabric`, for the standalone package `lightning_fabric`."""

from speed_strategy._standalone import load_adapter

load_adapter("fabric", __name__)
