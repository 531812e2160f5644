"""Leaves out some of the samples that are already learnt."""
