"""Collates samples of different lengths by padding them."""

import array
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from raysample._checks import brief, suggestion
from raysample._default_device import cpu_as_default
from raysample.sources.dtypes import warn_of_dtypes
from raysample.sources.token_batches import IGNORED


class Padded(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor


def pad(samples: Sequence[Any], *, value: float | Mapping[str, float] = 0, lengths: bool = False) -> Any:
    """A `collate_fn` that pads tensors, arrays, lists of numbers and bytes at the end, to the largest of the batch.

    Dicts, tuples and lists such as [ids, label] are collated field by field. Single numbers become a tensor, or a
    list if some are None. Numbers that make no array are refused, and anything else stays a list.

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
        first, where = column[0], "the samples" if name is None else f"field {name!r}"
        if isinstance(first, Mapping):
            if odd := [sample for sample in column if not isinstance(sample, Mapping) or sample.keys() != first.keys()]:
                raise ValueError(f"one sample has the fields {list(first)}, and another is {brief(odd[0])}")
            fields.update(first)
            return {key: collate([sample[key] for sample in column], key) for key in first}
        if isinstance(first, tuple) or any(_has_fields(item, column is samples) for item in column):
            width = len(first) if isinstance(first, list | tuple) else None
            if odd := [item for item in column[1:] if not isinstance(item, list | tuple) or len(item) != width]:
                raise ValueError(
                    f"cannot collate {where} field by field, as one is {brief(first)} and another {brief(odd[0])}: "
                    "give all the same fields, and a sequence to pad as one tensor, array or list of numbers"
                )
            parts = [collate(part, name) for part in zip(*column, strict=True)]
            return (
                type(first)(*parts)
                if hasattr(first, "_fields")
                else (tuple if isinstance(first, tuple) else list)(parts)
            )
        if isinstance(first, int | float) and len(set(map(type, column))) == 1:
            return default_collate(list(column))
        if all(item is None or _axes(item) == 0 for item in column):
            return _single_numbers(column, name, where)
        if all(isinstance(item, np.ndarray) and item.dtype == object and not item.size for item in column):
            return list(column)  # A table's empty lists of something else than numbers.
        found = [_tensor(item, where) for item in column]
        tensors = [tensor for tensor in found if tensor is not None]
        if len(tensors) < len(column):
            if any(tensor.numel() for tensor in tensors):
                odd_one = next(item for item, tensor in zip(column, found, strict=True) if tensor is None)
                raise ValueError(f"cannot pad {where}: some are arrays of numbers, but one is {brief(odd_one)}")
            return list(column)
        padded = _padded(tensors, _filling(value, name), name, where)
        return Padded(padded, torch.tensor([len(tensor) for tensor in tensors])) if lengths else padded

    with cpu_as_default():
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


def _single_numbers(column: Sequence[Any], name: Any, where: str) -> Any:
    # Python's floats as float64, which is what torch's collation makes of them.
    found = [
        item if item is None else _tensor(np.float64(item) if type(item) is float else item, where) for item in column
    ]
    tensors = [tensor for tensor in found if tensor is not None]
    if len(tensors) < len(found):
        return found
    dtype = _common_dtype(tensors, name, where)
    return torch.stack([tensor.to(dtype) for tensor in tensors])


def _common_dtype(tensors: list[torch.Tensor], name: Any, where: str) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    dtype = reduce(torch.promote_types, dtypes)
    if len(dtypes) > 1:
        if odd := [
            each for each in tensors if not (each.is_floating_point() or each.to(dtype).to(each.dtype).equal(each))
        ]:
            raise ValueError(
                f"cannot collate {where} as {dtype}, which some are, since that would round {brief(odd[0].tolist())}: "
                "give all the same dtype"
            )
        warn_of_dtypes(name, dtypes)
    return dtype


def _filling(value: float | Mapping[str, float], name: Any) -> float:
    if isinstance(value, Mapping) and name in value:
        return value[name]
    if name == "labels":
        return IGNORED
    return 0 if isinstance(value, Mapping) or str(name).endswith("mask") else value


def _is_flat(items: Sequence[Any]) -> bool:
    """The usual list, told without a Python call for each token."""
    return set(map(type, items)) <= {int, float, bool}


def _axes(item: Any) -> int | None:
    """How deep the numbers lie in it. None if it holds anything else."""
    if isinstance(item, torch.Tensor):
        return item.ndim
    if isinstance(item, list | tuple):
        inner = [0] if _is_flat(item) else [_axes(part) for part in item]
        return None if None in inner else 1 + max(axes or 0 for axes in inner)
    if hasattr(item, "__array__") or isinstance(item, range | array.array):
        values = np.asarray(item)
        if values.dtype == object and values.ndim:
            return _axes(values.tolist())
        return values.ndim if values.dtype.kind in "biufc" else None
    return 0 if isinstance(item, int | float | complex) else None


def _has_fields(item: Any, is_sample: bool) -> bool:
    """Whether it is a list that stands for a tuple: its entries are of different kinds, or a sample's tensors."""
    if not isinstance(item, list) or _is_flat(item):
        return False
    if is_sample:
        return len(set(map(_axes, item))) > 1 or any(isinstance(part, torch.Tensor) and part.ndim for part in item)
    kinds = {_axes(part) for part in item if not isinstance(part, list) or part}  # An empty list is of any kind.
    return len(kinds) > 1 and any(kinds)


def _tensor(item: Any, where: str) -> torch.Tensor | None:
    """None unless it is made of numbers."""
    if not isinstance(item, bytes | bytearray) and _axes(item) is None:
        return None
    try:
        return _converted(item)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"cannot pad {where}, as {brief(item)} is not one array ({error}): "
            "give each sequence a field of its own, in a tuple or a dict"
        ) from error


def _converted(item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item
    if isinstance(item, list | tuple):
        if not item:
            return torch.empty(0, dtype=torch.int64)  # It has no type, and ids are what is padded most.
        has_arrays = not _is_flat(item) and any(getattr(part, "ndim", 0) for part in item)
        return torch.stack([_converted(part) for part in item]) if has_arrays else torch.tensor(item)
    values = np.asarray(as_array(np.asarray(item) if hasattr(item, "__array__") else item))
    # A copy, because torch takes neither negative strides nor another byte order.
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def _padded(tensors: list[torch.Tensor], value: float, name: Any, where: str) -> torch.Tensor:
    # An empty list of Python's has no type, and no axes but the first.
    axes = max(tensor.ndim for tensor in tensors)
    filled = [tensor for tensor in tensors if tensor.numel()] or [tensor for tensor in tensors if tensor.ndim == axes]
    if len({tensor.ndim for tensor in filled}) > 1:
        shapes = {tensor.ndim: tuple(tensor.shape) for tensor in filled}
        raise ValueError(f"cannot pad {where} of shapes {list(shapes.values())}: give all the same number of axes")
    dtype = _common_dtype(filled, name, where)
    if not (dtype.is_floating_point or dtype.is_complex):
        if value % 1:
            raise ValueError(f"cannot pad whole numbers with {value}, in {where}: give a dict of values by field")
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        dtype = dtype if least <= value <= most else torch.int64
    filled += [tensor for tensor in tensors if tensor.ndim == filled[0].ndim and len(tensor)]  # Such as [[], []].
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in filled), strict=True)]
    batch = torch.full((len(tensors), *shape), value, dtype=dtype, device=filled[0].device)
    for row, tensor in enumerate(tensors):
        if tensor.numel():
            batch[row][tuple(slice(size) for size in tensor.shape)] = tensor
    return batch
