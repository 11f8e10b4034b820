"""A batch on its way from the cluster to a training worker."""

import io
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import ray.cloudpickle
import torch

from raysample._arrays import Array
from raysample.loading.results import Result

_SMALL = 2**16
"""A buffer of fewer bytes is pickled with the rest."""


class PackedResult(NamedTuple):
    """A `Result` whose large arrays and tensors lie in the object store as they are."""

    rest: bytes
    buffers: list[Array]

    @classmethod
    def of(cls, result: Result) -> "PackedResult":
        buffers = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _SMALL:
                buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return not is_large

        _Pickler(stream := io.BytesIO(), 5, is_in_band).dump(result)  # type: ignore[no-untyped-call]
        return cls(stream.getvalue(), buffers)

    def open(self) -> Any:
        """With one copy, since a training loop may write to its batch."""
        return pickle.loads(self.rest, buffers=[buffer.copy() for buffer in self.buffers]).open()


class _Pickler(ray.cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:  # Or every rank would get it on its node's first GPU.
            return torch.as_tensor, (value.detach().cpu(),)
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # numpy lacks its dtype or its layout, or it needs a gradient.
                return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]
