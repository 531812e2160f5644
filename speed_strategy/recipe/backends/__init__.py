"""A recipe's run on Lightning and on Composer."""
