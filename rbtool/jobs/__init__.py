"""One function per command, from a config to a result."""
