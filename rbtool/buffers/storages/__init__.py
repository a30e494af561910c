"""Storages hold rows."""
