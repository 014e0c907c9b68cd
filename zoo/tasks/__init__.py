"""What is computed from a network besides replies."""
