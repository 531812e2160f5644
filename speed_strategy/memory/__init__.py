"""How much memory a run will take, worked out without allocating it."""
