"""Finds, compiles and calls native code. Nothing here knows about any one op."""
