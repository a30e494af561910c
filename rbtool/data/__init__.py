"""Steps, spaces, episodes and the disk format, on NumPy alone."""
