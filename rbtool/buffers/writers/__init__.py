"""Writers pick where a row goes. Saves find the classes in this package's modules by name."""
