"""A person's own logs: tables, and the rules that turn their rows into steps."""
