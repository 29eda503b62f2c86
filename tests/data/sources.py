"""Shared by the tests of data."""

import numpy as np


def table(size, read):
    """A source whose class travels by value, so that a worker need not import this file."""

    class Table:
        def __len__(self):
            return size

        def __getitem__(self, index):
            return read(index)

    return Table()


def real(batches):
    return [x for batch in batches for x in rows(batch)]


def rows(batch):
    data = np.asarray(batch.data)
    return (data if batch.mask is None else data[np.asarray(batch.mask)]).tolist()
