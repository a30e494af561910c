"""Samplers pick which rows come out. Saves find the classes in this package's modules by name."""
