"""Steps the user's optimizers on shards, and keeps their state."""
