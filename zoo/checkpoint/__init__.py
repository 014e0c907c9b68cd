"""The files of a checkpoint, and matching its tensors with a network's weights."""
