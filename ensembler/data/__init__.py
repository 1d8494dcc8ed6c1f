"""The data types: pools, labels, options and splits. Nothing here reads a file."""
