"""Starting or joining a Ray cluster."""
