"""From a prompt to tokens and patches."""
