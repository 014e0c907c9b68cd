"""Running within a limit on memory: asking for room, measuring it, and streaming weights from their files."""
