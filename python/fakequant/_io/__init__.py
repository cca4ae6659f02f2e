"""Files of tensors, ours and those of other libraries."""
