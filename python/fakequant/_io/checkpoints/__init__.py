"""Reads the tensors of the files that models are saved in."""
