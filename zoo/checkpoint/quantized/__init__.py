"""Quantised weights in safetensors files. Several stored tensors become one weight, in a format of the kernels."""
