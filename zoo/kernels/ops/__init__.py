"""One folder per op: `reference.py` defines it and checks its arguments, `gpu.py` is Triton and `cpu.py` is numba.

`gradient.py` makes it differentiable, with the kernels of `gpu_backward.py` and `cpu_backward.py`.
"""
