"""Summaries and checks of a dataset, on NumPy alone."""
