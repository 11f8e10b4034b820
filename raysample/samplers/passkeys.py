"""Reads a DataLoader's sampler pass by pass, and looks into a later pass without disturbing it."""

import base64
import contextlib
import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from raysample.sources.generators import borrowed_generators

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def orderer(sampler: Any) -> Any:
    """The sampler that decides the order: `sampler`, or the one that it batches."""
    return sampler if hasattr(sampler, "set_epoch") else getattr(sampler, "sampler", sampler)


def epoch(sampler: Any) -> int | None:
    """What `set_epoch` was last told, if that can be seen."""
    inner = orderer(sampler)
    value = getattr(inner, "epoch", getattr(inner, "_epoch", None))
    return int(value) if hasattr(inner, "set_epoch") and isinstance(value, int | np.integer) else None


def generator(sampler: Any) -> torch.Generator | None:
    """What a sampler without epochs draws from, if that can be seen. It may be torch's global generator."""
    inner = orderer(sampler)
    if hasattr(inner, "set_epoch"):
        return None
    if isinstance(own := getattr(inner, "generator", None), torch.Generator):
        return own
    return torch.default_generator if isinstance(inner, _RANDOM) else None


def saved(source: torch.Generator) -> str:
    return base64.b64encode(source.get_state().numpy().tobytes()).decode()


def restore(source: torch.Generator, state: str) -> None:
    source.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))


def draw_seed(source: torch.Generator | None) -> int:
    """The draw that a DataLoader makes for its workers. It moves the order of a sampler that shares the generator."""
    return int(torch.empty((), dtype=torch.int64, device=source.device if source else "cpu").random_(generator=source))


def guess(
    sampler: Any, dataset: Any, source: torch.Generator | None, seeds_workers: bool, next_epoch: int, count: int
) -> list[Any]:
    """The first keys that a copy of the sampler gives for `next_epoch`, or none if it cannot say.

    `source` is the loader's generator, and `seeds_workers` whether the loader will draw from it before that pass.
    """
    inner = orderer(sampler)
    unchanged = ("dataset", "data_source", *(("indices", "weights") if type(inner) in _RANDOM else ()))
    held = [dataset, *(getattr(inner, name, None) for name in unchanged)]
    held += [value for value in getattr(inner, "__dict__", {}).values() if isinstance(value, Dataset)]
    # The real sampler is asked for the real pass, and raises then whatever is wrong with it.
    with contextlib.suppress(Exception), borrowed_generators():
        twin, source = copy.deepcopy((sampler, source), {id(data): data for data in held})
        if hasattr(inner, "set_epoch"):
            orderer(twin).set_epoch(next_epoch)
        keys = iter(twin)
        if seeds_workers:
            draw_seed(source)
        return list(itertools.islice(keys, count))
    return []
