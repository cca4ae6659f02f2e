"""A whole model as an integer engine runs it."""
