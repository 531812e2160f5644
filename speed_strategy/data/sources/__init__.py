"""Where a `Feed` gets its batches: from a dataset with indices, or from a stream."""
