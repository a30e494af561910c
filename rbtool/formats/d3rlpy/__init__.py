"""d3rlpy's HDF5 files."""
