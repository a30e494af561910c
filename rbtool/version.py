"""The version of rbtool, which the files that it saves record."""

__version__ = "0.2.0"
