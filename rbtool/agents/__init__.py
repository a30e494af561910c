"""The learning algorithms, one to a file. `base.py` has what they share, and how to add one."""
