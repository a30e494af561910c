"""RLlib's offline data."""
