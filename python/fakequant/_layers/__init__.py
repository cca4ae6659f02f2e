"""The logic of the quantization-aware layers, which both frameworks share."""
