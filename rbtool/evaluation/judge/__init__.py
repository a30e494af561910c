"""Judging a policy on a log alone. docs/judging.md has the methods."""
