"""One folder for each op.

| File | What it holds |
| --- | --- |
| `reference.py` | The definition in plain PyTorch, and the check of the arguments |
| `cpu.py`, `gpu.py` | The numba and Triton kernels |
| `cpu_backward.py`, `gpu_backward.py` | Their gradients' kernels |
| `op.py` | Their registration with `torch.library`, with fake implementations and autograd, and the public function |
"""
