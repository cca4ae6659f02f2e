"""What schemes do to tensors: the measures, and their table and page."""
