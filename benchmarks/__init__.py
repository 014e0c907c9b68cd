"""Measurements of zoo's speed, memory and accuracy. `python -m benchmarks --help` lists them."""
