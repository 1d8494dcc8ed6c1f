"""A finished run: its record, its summaries and report, and how it is saved and loaded."""
