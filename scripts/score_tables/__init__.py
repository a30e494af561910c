"""The returns that the agents reach, beside d3rlpy's, and the judge's accuracy on public data."""
