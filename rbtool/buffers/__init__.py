"""The replay buffer and its parts."""
