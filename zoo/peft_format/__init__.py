"""Reading and writing adapters in peft's format."""
