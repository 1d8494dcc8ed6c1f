"""The `table` source: features of text, image and tabular columns."""
