"""The returns that the agents reach, beside d3rlpy's."""
