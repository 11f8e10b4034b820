"""Moves batches, however nested, to a device."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def own_device() -> torch.device:
    """This process's GPU, or the CPU if it has none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.cuda.current_device()
    return torch.device("cuda", chosen or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor in it changed, in containers of the same types."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(item, change) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        twin = copy.copy(value)
        twin.update(items)
        return twin
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        # Its batch sizes must stay on the CPU.
        data, order, inverse = map_tensors((value.data, value.sorted_indices, value.unsorted_indices), change)
        return value._replace(data=data, sorted_indices=order, unsorted_indices=inverse)
    if isinstance(value, list | tuple):
        changed = [map_tensors(item, change) for item in value]
        return type(value)(*changed) if hasattr(value, "_fields") else type(value)(changed)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(getattr(value, field.name), change))
        return record
    return value


def pinned(batch: Any) -> Any:
    if hasattr(batch, "pin_memory") and not isinstance(batch, torch.Tensor):
        return batch.pin_memory()
    return map_tensors(batch, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def moved(batch: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def on_device(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    if device.type == "cpu":
        return batches
    return _one_ahead(batches, device) if device.type == "cuda" else (moved(batch, device) for batch in batches)


def _one_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Copy each batch on a side stream while the loop works on the one before."""
    side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def claim(tensor: torch.Tensor) -> torch.Tensor:
        # The memory belongs to the side stream, which could otherwise reuse it while the loop's kernels still read it.
        tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    ready: list[Any] = []
    try:
        for batch in batches:
            with torch.cuda.stream(side):
                coming = moved(batch, device, non_blocking=True)
            yield from ready
            torch.cuda.current_stream(device).wait_stream(side)
            ready = [map_tensors(coming, claim)]
    except Exception:
        yield from ready  # The error belongs to the batch after it.
        raise
    yield from ready
