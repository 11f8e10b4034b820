"""Finds the tensors in a batch, however nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from raysample._checks import is_instance

_PLAIN_MAPPINGS = [
    ("transformers.tokenization_utils_base", "BatchEncoding"),
    ("transformers.feature_extraction_utils", "BatchFeature"),
]
"""Their `to` only moves their tensors, and misses some that are nested."""


def map_tensors(value: Any, change: Callable[[Any], Any], or_with: str | None = None) -> Any:
    """`value` with each tensor in it changed, in containers of the same types.

    An object that has the method `or_with` is given to `change` as a whole.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, order, inverse = map_tensors((value.data, value.sorted_indices, value.unsorted_indices), change)
        return value._replace(data=data, sorted_indices=order, unsorted_indices=inverse)
    if or_with and _has_own(value, or_with):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(item, change, or_with) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        twin = copy.copy(value)
        twin.update(items)
        return twin
    if isinstance(value, list | tuple):
        changed = [map_tensors(item, change, or_with) for item in value]
        return type(value)(*changed) if hasattr(value, "_fields") else type(value)(changed)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(getattr(value, field.name), change, or_with))
        return record
    return value


def _has_own(value: Any, method: str) -> bool:
    """The class is asked, since some dicts give a key, or even a new dict, for any attribute."""
    return callable(getattr(type(value), method, None)) and not any(is_instance(value, *c) for c in _PLAIN_MAPPINGS)
