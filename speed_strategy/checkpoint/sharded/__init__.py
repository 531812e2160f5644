"""The sharded checkpoint: a folder in which each rank writes its own shards."""
