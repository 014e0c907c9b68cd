"""From a name to files, and from files to parameters."""
