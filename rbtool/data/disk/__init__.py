"""The saved-buffer format, which docs/formats.md specifies."""
