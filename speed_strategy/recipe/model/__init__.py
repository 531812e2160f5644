"""Builds, probes and exports a recipe's transformers model."""
