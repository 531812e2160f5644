"""Where a bucket's weights are, and the parameter classes that guard them."""
