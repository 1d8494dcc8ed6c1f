"""Recipes: the schema, YAML parsing, validation and the built-in recipes."""
