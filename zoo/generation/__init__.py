"""From prepared prompts to replies."""
