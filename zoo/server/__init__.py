"""The OpenAI-compatible server of `zoo serve`."""
