"""The built-in components. They register through the same hooks as any other plugin."""
