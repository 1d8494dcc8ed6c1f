"""Readers that convert files and dataframes to tables and arrays."""
