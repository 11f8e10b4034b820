"""Pins batches, and moves them to a device."""

import copy
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from raysample._process import train_worker
from raysample.loading.batch_specs import BatchSpec
from raysample.loading.containers import map_tensors

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def own_device() -> torch.device:
    """This process's GPU, or the CPU if it has none. CUDA is not started: a trainer may yet fork its processes."""
    if train_worker() and (ray_torch := sys.modules.get("ray.train.torch")):
        # Ray names a GPU for a worker that has a logical one, also where there is no CUDA.
        device: torch.device = ray_torch.get_device()
        return device if device.type != "cuda" or torch.cuda.is_available() else torch.device("cpu")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.cuda.is_initialized() and torch.cuda.current_device()  # type: ignore[no-untyped-call]
    return torch.device("cuda", chosen or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def pinned(batch: Any) -> Any:
    return map_tensors(batch, _pinned, or_with="pin_memory")


def _pinned(value: Any) -> Any:
    """torch pins only some nested and quantized tensors and wrappers, so those are copied from where they are."""
    if not isinstance(value, torch.Tensor):
        return _call_on_copy(value, "pin_memory")
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if not value.is_cpu or is_wrapper or value.is_nested or value.is_quantized or value.is_mkldnn:
        return value
    return compact(value).pin_memory()


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """With each element in a place of its own and no gaps, and its axes in the same order in memory.

    Pinning keeps the strides. So it fails on an expanded tensor, and of a slice it would pin all that lies between.
    """
    if tensor.layout in _SPARSE:  # Its values may be such a view.
        return tensor.clone()
    is_compact = tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return tensor if is_compact else tensor.clone()


def moved(value: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    """A tensor, or any other object that has a `to`, on this device."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)
    options = {"non_blocking": True} if non_blocking and _names_non_blocking(type(value).to) else {}
    try:
        return _call_on_copy(value, "to", device, **options)
    except Exception as error:
        error.add_note(f"raysample was calling {type(value).__name__}.to({str(device)!r}), to move it to that device.")
        raise


def _call_on_copy(value: Any, method: str, *arguments: Any, **options: Any) -> Any:
    """Many such methods work in place, as PyG's do, and the object may be the dataset's own."""
    twin = copy.copy(value)
    result = getattr(twin, method)(*arguments, **options)
    return twin if result is None else result


@lru_cache
def _names_non_blocking(method: Any) -> bool:
    """Taking `**kwargs` is not enough: they may be passed on to a `to` that takes the device alone."""
    with suppress(ValueError):  # A compiled method may have no signature.
        return "non_blocking" in inspect.signature(method).parameters
    return False


class Transfer:
    """Moves one loader's batches. Plain tensors go a batch ahead of the loop, and all else when the loop asks for it.

    On CUDA, what goes ahead is copied on a side stream. Its memory then belongs to that stream, which could reuse it
    while the loop's kernels still read it, unless `record_stream` is called. That takes plain tensors only, and there
    is no telling what memory another object holds. So the rest is copied on the loop's own stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, batches: Iterator[tuple[BatchSpec, Any]]) -> Iterator[tuple[BatchSpec, Any]]:
        """`batches` is endless."""
        return batches if self._device.type == "cpu" else self._one_ahead(batches)

    def _one_ahead(self, batches: Iterator[tuple[BatchSpec, Any]]) -> Iterator[tuple[BatchSpec, Any]]:
        coming = None
        while True:
            spec, batch = coming or self._begin(*next(batches))
            batch = self._finish(batch)
            try:
                # Between epochs a loop may change its dataset, and the next batch must show that, as it does on a CPU.
                coming = None if spec.ends_epoch else self._begin(*next(batches))
            except Exception:
                yield spec, batch  # The error belongs to the batch after it.
                raise
            yield spec, batch

    def _begin(self, spec: BatchSpec, batch: Any) -> tuple[BatchSpec, Any]:
        if self._device.type != "cuda":
            return spec, map_tensors(batch, partial(_move_if_plain, device=self._device), or_with="to")
        # On its own, the stream's context would end by starting CUDA on GPU 0, in a process that has chosen none.
        with torch.cuda.device(self._side.device), torch.cuda.stream(self._side):
            return spec, map_tensors(batch, partial(_move_if_plain, device=self._side.device), or_with="to")

    def _finish(self, batch: Any) -> Any:
        if self._device.type != "cuda":
            return map_tensors(batch, partial(moved, device=self._device), or_with="to")
        loops_stream = torch.cuda.current_stream(self._side.device)
        loops_stream.wait_stream(self._side)
        return map_tensors(batch, partial(_hand_over, stream=loops_stream), or_with="to")

    @cached_property
    def _side(self) -> Any:
        """One for good, since torch caches memory for each stream apart."""
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def _move_if_plain(value: Any, device: torch.device) -> Any:
    return moved(value, device, non_blocking=device.type == "cuda") if _is_plain(value) else value


def _hand_over(value: Any, stream: Any) -> Any:
    if not _is_plain(value):
        return moved(value, stream.device, non_blocking=True)
    value.record_stream(stream)
    return value
