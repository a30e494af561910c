"""Typer commands: each parses, calls a job and prints."""
