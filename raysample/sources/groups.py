"""Splits a batch by where its rows live, and puts it back together."""

from itertools import pairwise

import numpy as np

from raysample._arrays import Ints


def group(labels: Ints) -> tuple[list[tuple[int, Ints]], Ints]:
    """Return each label with the positions that have it, and the order that restores the groups put end to end."""
    sorting = np.argsort(labels, kind="stable")
    ordered = labels[sorting]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(labels)]
    restoring = np.empty_like(sorting)
    restoring[sorting] = np.arange(len(labels))
    return [(int(ordered[start]), sorting[start:stop]) for start, stop in pairwise(bounds) if start < stop], restoring
