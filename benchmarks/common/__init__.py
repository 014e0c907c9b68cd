"""What several benchmarks use: timing, and one interface to zoo, transformers and llama.cpp."""
