"""A simulated GPU under torch's real CUDA build. docs/simulated-gpu.md describes it, and ../simulate.py starts it.

Imports within this package are relative, because a simulated program loads it under a private name.
"""
