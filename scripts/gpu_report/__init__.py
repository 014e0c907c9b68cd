"""The sections of `scripts/benchmark_gpu.py`."""
