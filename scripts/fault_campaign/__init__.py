"""Faults put in the way of rbtool, and checks that nothing is lost. See docs/faults.md."""
