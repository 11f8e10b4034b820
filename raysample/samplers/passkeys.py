"""Reads a DataLoader's sampler pass by pass, and looks into a later pass without disturbing it."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from raysample.loading.seeding import borrowed_generators

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def orderer(sampler: Any) -> Any:
    """The sampler that decides the order: `sampler`, or the one that it batches."""
    return sampler if hasattr(sampler, "set_epoch") else getattr(sampler, "sampler", sampler)


def epoch(sampler: Any) -> int | None:
    """What `set_epoch` was last told, if that can be seen."""
    inner = orderer(sampler)
    value = getattr(inner, "epoch", getattr(inner, "_epoch", None))
    return int(value) if hasattr(inner, "set_epoch") and isinstance(value, int | np.integer) else None


def draw_seed(sampler: Any) -> int | None:
    """A seed from the generator of one of torch's random samplers. None for any other sampler."""
    inner = orderer(sampler)
    if not isinstance(inner, _RANDOM) or hasattr(inner, "set_epoch"):
        return None
    return int(torch.randint(2**62, (), generator=inner.generator, device="cpu"))


def keys(sampler: Any, seed: int | None) -> Iterator[Any]:
    """One pass. A seed makes that of a random sampler repeatable, and so possible to foresee and to resume."""
    if seed is not None:
        sampler = copy.copy(sampler)
        if orderer(sampler) is not sampler:
            sampler.sampler = copy.copy(sampler.sampler)
        orderer(sampler).generator = torch.Generator().manual_seed(seed)
    return iter(cast(Iterable[Any], sampler))


def guess(sampler: Any, dataset: Any, seed: int | None, next_epoch: int, count: int) -> list[Any]:
    """The first keys that a copy of the sampler gives for `next_epoch`, or none if it cannot say."""
    inner = orderer(sampler)
    held = [dataset, getattr(inner, "dataset", None), getattr(inner, "data_source", None)]
    held += [value for value in getattr(inner, "__dict__", {}).values() if isinstance(value, Dataset)]
    # The real sampler is asked for the real pass, and raises then whatever is wrong with it.
    with contextlib.suppress(Exception), borrowed_generators():
        twin = sampler if seed is not None else copy.deepcopy(sampler, {id(data): data for data in held})
        if hasattr(inner, "set_epoch"):
            orderer(twin).set_epoch(next_epoch)
        return list(itertools.islice(keys(twin, seed), count))
    return []
