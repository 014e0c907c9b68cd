"""What is done to a built network from outside: quantisation, streaming and LoRA."""
