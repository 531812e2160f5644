"""Matrix products and attention on CPUs."""
