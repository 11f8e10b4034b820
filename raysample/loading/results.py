"""Wraps a batch for its way through a DataLoader.

From subprocesses, all batches come through one pipe. A subprocess that is killed in the middle of a long message leaves
the reader waiting for the rest, past any timeout. So a message here is short enough for the kernel to write it whole
or not at all, and a longer one goes through shared memory.
"""

import io
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch

from raysample._arrays import Array
from raysample._process import cloud_pickler
from raysample.loading.transfer import pinned

_LONGEST_MESSAGE = 3840
"""Linux's PIPE_BUF of 4,096 bytes, less room for the DataLoader's own envelope."""
# Handing over a piece of shared memory takes a socket and a handshake. Up to these sizes, copying a tensor is quicker:
# the first for one that is in shared memory already, and the second for one that would have to be put there.
_SMALL_SHARED, _SMALL = 3072, 2**18


@dataclass(slots=True)
class Result:
    """Hides a batch from the DataLoader, which would rebuild its containers to pin it, and miss some."""

    batch: Any
    error: Exception | None = None

    def pin_memory(self) -> "Result":
        return Result(pinned(self.batch), self.error)

    def open(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.batch


def failed(error: Exception, where: str) -> Result:
    """The error that is being handled, with its traceback, in a form that another process can raise."""
    story = f"In {where}:\n{traceback.format_exc()}"
    error.add_note(story)
    return Result(None, portable(error, story))


def portable(error: Exception, story: str = "") -> Exception:
    """A copy that can be pickled, and that keeps no frame's data alive."""
    with suppress(Exception):  # Many exceptions can be pickled and not unpickled.
        copy: Exception = pickle.loads(cloud_pickler().dumps(error))
        return copy
    return RuntimeError(story or repr(error))


class PickledResult:
    """A result in a subprocess, which arrives as that result.

    It is pickled at once: the queue would do that on a thread that drops what it cannot pickle, and tells nobody.
    """

    def __init__(self, result: Result) -> None:
        _Pickler(stream := io.BytesIO()).dump((result.batch, result.error))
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
            if value.is_quantized:  # torch would share it without its scales.
                return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # type: ignore[no-untyped-call]
            with suppress(TypeError, RuntimeError):  # numpy lacks its dtype or its layout, or it needs a gradient.
                array = value.numpy()
                if value.is_contiguous() and array.nbytes <= (_SMALL_SHARED if value.is_shared() else _SMALL):  # type: ignore[no-untyped-call]
                    return _tensor_of, (array,)
        elif isinstance(value, type | FunctionType) and not _has_name(value):
            return pickle.loads, (cloud_pickler().dumps(value),)
        return NotImplemented


def _has_name(value: Any) -> bool:
    """Whether pickle can find this class or function. Those of a driver's script are nameless in a Ray worker."""
    try:
        return attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return False


def _tensor_of(array: Array) -> torch.Tensor:
    return torch.from_numpy(array).clone()


def _opened(content: bytes | torch.Tensor) -> Result:
    return Result(*pickle.loads(content if isinstance(content, bytes) else content.numpy().data))
