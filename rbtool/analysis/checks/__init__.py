"""The checks on a dataset, grouped by what they are about. `inspection.CHECKS` lists them all."""
