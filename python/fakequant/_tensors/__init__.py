"""Single tensors of any framework, and their route to the native code."""
