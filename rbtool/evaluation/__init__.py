"""What to do with a trained policy: run it, judge it on a log, and export it."""
