"""From a name or a config to a `Model`."""
