"""What the CPU kernels are written with: vectors, a register tile and a threaded launch."""
