"""What the tests of variable-length batches share."""

import numpy as np

LOG_NORMAL = np.clip(np.random.RandomState(0).lognormal(4, 0.8, 200_000), 1, 1024).astype(np.int64)


def epoch_of(plan, epoch=0):
    first = sum(map(plan.steps_in_epoch, range(epoch)))
    return [plan.batch(step) for step in range(first, first + plan.steps_in_epoch(epoch))]


def column(batches, name):
    return np.concatenate([getattr(batch, name) for batch in batches])


def documents(lengths):
    """Token t of document d is 1000 d + t + 1, so that each says where it is from."""
    return [[1000 * row + token + 1 for token in range(length)] for row, length in enumerate(lengths)]
