"""A simulated GPU under torch's real CUDA build. ../simulate.py starts it: see docs/internals/simulated-gpu.md.

Imports within this package are relative, because a simulated program loads it under a private name.
"""
