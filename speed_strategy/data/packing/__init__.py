"""Puts several whole samples in each row, and keeps them apart."""
