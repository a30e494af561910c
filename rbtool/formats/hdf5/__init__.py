"""Reading and writing HDF5, for the formats that are stored in it."""
