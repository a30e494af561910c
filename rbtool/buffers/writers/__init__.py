"""Writers pick where a row goes."""
