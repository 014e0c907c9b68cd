"""Tensor parallelism: dividing the blocks among the ranks of a mesh."""
