"""Dataset formats, each read as chunks of steps.

`detection` picks the reader. Each library's format has a package or a module of its name, and
`tables` reads a person's own logs. They build on `hdf5`, `schema` and `common`. `writing` holds
what a writer is given, and `arrays` and `renaming` wrap data that is already open.
"""
