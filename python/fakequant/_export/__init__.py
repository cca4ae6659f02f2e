"""The deployed model, and the files that are written from it."""
