"""Keeps a default device, from `torch.set_default_device` or `with torch.device(...)`, away from the data.

Under one, a dataset or a sampler would draw from that device's generator, and so give other values and another order.
torch is not imported: a process that has set such a device has loaded it.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_NOTHING = nullcontext()


def cpu_as_default() -> AbstractContextManager[Any]:
    """New tensors are on the CPU inside it. Do not yield in there: it would hold for the loop as well."""
    return sys.modules["torch"].device("cpu") if _has_function_mode() else _NOTHING


def clear_default_device() -> None:
    """For a subprocess, which has its parent's if it was forked, and may have its script's if it was spawned."""
    torch = sys.modules["torch"]
    while _has_function_mode():
        torch.overrides._pop_mode()  # Only a `with` block's end does this in public, and a fork never gets there.
    torch.set_default_device(None)


def _has_function_mode() -> bool:
    """A default device is such a mode. This is the public way to ask, as None has no torch function of its own."""
    overrides = sys.modules.get("torch.overrides")
    return bool(overrides and overrides.has_torch_function_unary(None))
