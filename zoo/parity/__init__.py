"""`zoo parity`: one checkpoint through zoo and through transformers."""
