"""Reads and writes a partitioned model's weights."""
