"""Ways to choose the scales of a model."""
