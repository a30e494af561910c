"""Samplers pick which rows come out."""
