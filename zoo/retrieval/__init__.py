"""Embedding, reranking and classification: the prompts that each kind of model expects, and how they are run."""
