"""Hydra config groups, installed as `rbtool.conf`."""
