"""Storages hold rows. Saves find the classes in this package's modules by name."""
