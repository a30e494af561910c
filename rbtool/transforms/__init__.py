"""Transforms for samples, for rows being written and for a collector's steps."""

from rbtool.transforms.base import Transform
from rbtool.transforms.compose import Compose

__all__ = ["Compose", "Transform"]
