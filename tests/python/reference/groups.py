"""Which scale each element uses, as an explicit index for every element."""

import numpy as np


class Groups:
    def __init__(self, shape, axis=None, block=None):
        runs = [None] * len(shape)  # None: the whole axis shares a scale.
        if block is None and axis is not None:
            runs[axis] = 1
        elif isinstance(block, tuple):
            runs = [1] * (len(shape) - 2) + list(block)
        elif block is not None:
            runs = [1] * len(shape)
            runs[-1 if axis is None else axis] = None if block == -1 else block

        counts = []
        self.index = np.zeros((), np.int64)
        for length, run in zip(shape, runs, strict=True):
            counts.append(-(-length // run) if run else 1)
            along = np.arange(length) // run if run else np.zeros(length, np.int64)
            self.index = self.index[..., None] * counts[-1] + along
        if block is not None:
            self.shape = tuple(counts)
        else:
            self.shape = () if axis is None else (shape[axis],)

    def largest(self, values):
        """Each group's largest value, at least 0."""
        result = np.zeros(int(np.prod(self.shape)), values.dtype)
        np.maximum.at(result, self.index.ravel(), values.ravel())
        return result.reshape(self.shape) + 0

    def spread(self, per_group):
        """One value for each element, from one for each group or one for all."""
        return np.broadcast_to(per_group, self.shape).ravel()[self.index]
