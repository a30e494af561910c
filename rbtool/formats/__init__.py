"""Other libraries' dataset formats, each read as chunks of steps and some also written.

`catalog` lists them, and each has a file of its name. The files that they share are:

- `files`, `hdf5`, `npz`, `parquet` and `pickles`, which open the containers safely;
- `columns`, which checks the arrays in them, and `chunks`, which shapes those into steps;
- `notes`, with what readers report, and `export`, with what writers are given.

`memory` presents arrays that are already in memory as a dataset.
"""
