"""What can be wrong with a dataset: one class for each kind of fault."""
