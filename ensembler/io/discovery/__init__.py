"""File discovery: selects and names the candidate files, and pairs them with test files."""
