"""GGUF files, read as the checkpoint that llama.cpp's converter made them from."""
