"""One folder per op: `reference.py` defines it and checks its arguments, `gpu.py` is Triton and `cpu.py` is numba."""
