"""Writing a model as a checkpoint, and noticing what would be lost on the way."""
