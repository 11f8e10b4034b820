"""Collates samples of different lengths by padding them."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from raysample._checks import brief, suggestion

IGNORED = -100
"""The label that torch's losses leave out."""


class Padded(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor


def pad(samples: Sequence[Any], *, value: float | Mapping[str, float] = 0, lengths: bool = False) -> Any:
    """A `collate_fn` that pads tensors, arrays, lists of numbers and bytes at the end, to the largest of the batch.

    Dicts and tuples are collated field by field. Single numbers become a tensor, and anything else stays a list.

    Args:
        samples: The batch.
        value: What to pad with, or a dict of that by field. A field called "labels" gets -100 and one whose name ends
            in "mask" gets 0, unless the dict names them.
        lengths: Give each padded tensor as a pair (values, lengths), with each sample's size along its first axis.
    """
    if not len(samples):
        raise ValueError("pad needs at least one sample")
    fields: set[Any] = set()

    def collate(column: Sequence[Any], name: Any) -> Any:
        first = column[0]
        if isinstance(first, Mapping):
            if odd := [sample for sample in column if not isinstance(sample, Mapping) or sample.keys() != first.keys()]:
                raise ValueError(f"one sample has the fields {list(first)}, and another is {brief(odd[0])}")
            fields.update(first)
            return {key: collate([sample[key] for sample in column], key) for key in first}
        if isinstance(first, tuple):
            parts = [collate(part, name) for part in zip(*column, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
        if isinstance(first, Number | np.bool_):
            return default_collate(list(column))
        found = [_tensor(item) for item in column]
        tensors = [tensor for tensor in found if tensor is not None]
        where = "the samples" if name is None else f"field {name!r}"
        if len(tensors) < len(column):
            if any(tensor.numel() for tensor in tensors):
                odd_one = next(item for item, tensor in zip(column, found, strict=True) if tensor is None)
                raise ValueError(f"cannot pad {where}: some are arrays of numbers, but one is {brief(odd_one)}")
            return list(column)
        if not any(tensor.ndim for tensor in tensors):
            return torch.stack(tensors)
        padded = _padded(tensors, _filling(value, name), where)
        return Padded(padded, torch.tensor([len(tensor) for tensor in tensors])) if lengths else padded

    batch = collate(samples, None)
    if isinstance(value, Mapping) and (unknown := [name for name in value if name not in fields]):
        known = sorted(map(str, fields))
        raise ValueError(
            f"a padding value is given for {unknown[0]!r}{suggestion(unknown[0], known)}, but the fields are {known}"
        )
    return batch


def as_array(value: Any) -> Any:
    """Bytes as tokens, and a table's nested lists as one array. Anything else as it is."""
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8).astype(np.int64)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.array(value.tolist())
    return value


def _filling(value: float | Mapping[str, float], name: Any) -> float:
    if isinstance(value, Mapping) and name in value:
        return value[name]
    if name == "labels":
        return IGNORED
    return 0 if isinstance(value, Mapping) or str(name).endswith("mask") else value


def _tensor(item: Any) -> torch.Tensor | None:
    """None unless it is an array of numbers."""
    try:
        return item if isinstance(item, torch.Tensor) else torch.tensor(as_array(item))
    except (TypeError, ValueError, RuntimeError):
        return None


def _padded(tensors: list[torch.Tensor], value: float, where: str) -> torch.Tensor:
    # An empty list has no type, and no axes but the first.
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    if len({tensor.ndim for tensor in filled}) > 1:
        shapes = {tensor.ndim: tuple(tensor.shape) for tensor in filled}
        raise ValueError(f"cannot pad {where} of shapes {list(shapes.values())}: give all the same number of axes")
    dtype = filled[0].dtype
    for other in {tensor.dtype for tensor in filled}:
        dtype = torch.promote_types(dtype, other)
    if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        if value % 1:
            raise ValueError(f"cannot pad whole numbers with {value}, in {where}: give a dict of values by field")
        limits = torch.iinfo(dtype)
        dtype = dtype if limits.min <= value <= limits.max else torch.int64
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in filled), strict=True)]
    batch = torch.full((len(tensors), *shape), value, dtype=dtype, device=filled[0].device)
    for row, tensor in enumerate(tensors):
        if tensor.numel():
            batch[row][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch
