"""Dataset formats, each read as chunks of steps."""
