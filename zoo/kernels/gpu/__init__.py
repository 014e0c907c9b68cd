"""What the Triton kernels share: the launcher and the tile table."""
