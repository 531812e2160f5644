"""Holds each bucket's weights, and guards the user's parameters while their values are split or sharded."""
