"""People's own logs: from tables of any kind, through a schema, to steps."""
