"""A mixture of experts: tokens sorted by expert, grouped matrix products, and the gate between them."""
