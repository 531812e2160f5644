"""Keeps shards and optimizer state off the device, in host memory or in files."""
