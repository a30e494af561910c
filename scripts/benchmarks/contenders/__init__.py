"""One program per library. Each runs in its own environment and prints a single figure."""
