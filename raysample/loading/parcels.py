"""Wraps a batch for its way through a DataLoader.

From subprocesses, all batches come through one pipe. A subprocess that is killed in the middle of a long message leaves
the reader waiting for the rest, past any timeout. So a message here is short enough for the kernel to write it whole
or not at all, and a longer one goes through shared memory.
"""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from raysample._arrays import Array
from raysample.loading.transfer import pinned

_LONGEST_MESSAGE = 3840
"""Linux's PIPE_BUF of 4,096 bytes, less room for the DataLoader's own envelope."""
# Handing over a piece of shared memory takes a socket and a handshake. Up to these sizes, copying a tensor is quicker:
# the first for one that is in shared memory already, and the second for one that would have to be put there.
_SMALL_SHARED, _SMALL = 3072, 2**18


@dataclass(slots=True)
class Parcel:
    """Hides a batch from the DataLoader, which would rebuild its containers to pin it, and miss some."""

    batch: Any

    def pin_memory(self) -> "Parcel":
        return Parcel(pinned(self.batch))


class Sealed:
    """A batch in a subprocess, which arrives as a `Parcel`.

    It is pickled at once: the queue would do that on a thread that drops what it cannot pickle, and tells nobody.
    """

    def __init__(self, batch: Any) -> None:
        _Pickler(stream := io.BytesIO()).dump(batch)
        self._content: bytes | torch.Tensor
        if stream.tell() <= _LONGEST_MESSAGE:
            self._content = stream.getvalue()
        else:
            content: Any = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
            self._content = content.share_memory_()

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self._content,)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # numpy lacks its dtype or its layout, or it needs a gradient.
                array = value.numpy()
                if value.is_contiguous() and array.nbytes <= (_SMALL_SHARED if value.is_shared() else _SMALL):  # type: ignore[no-untyped-call]
                    return _tensor_of, (array,)
        return NotImplemented


def _tensor_of(array: Array) -> torch.Tensor:
    return torch.from_numpy(array).clone()


def _opened(content: bytes | torch.Tensor) -> Parcel:
    return Parcel(pickle.loads(content if isinstance(content, bytes) else content.numpy().data))
