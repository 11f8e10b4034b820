"""Collectives on the job's own process groups, whatever their backend.

No group is opened beside them: gloo finds its address by the host's name, which on many hosts stands for loopback.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from raysample.loading.transfer import own_device

_ROUND_BYTES = 2**25
"""What one all-gather brings in from all processes together. Under NCCL it lies in the GPU's memory."""


def collective_device(backends: str, device: torch.device) -> torch.device:
    """Where a group with these backends, such as "cuda:nccl", wants its tensors. `device` is the loader's."""
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if device.type in kinds:
        return device
    return own if (own := own_device()).type in kinds else torch.device(kinds[0])


# Lightning evaluates in inference mode, and gloo's threads cannot write to a tensor that was made in it.
@torch.inference_mode(False)
def summed(numbers: Sequence[int], groups: Sequence[Any], device: torch.device) -> list[int]:
    """Each number, added up over one group after the other. None stands for the whole job."""
    sums = torch.tensor(numbers, device="cpu")
    for group in groups:
        sums = sums.to(collective_device(dist.get_backend_config(group), device))
        dist.all_reduce(sums, group=group)
    return sums.tolist()


@torch.inference_mode(False)
def gathered(content: bytes, sizes: Sequence[int], device: torch.device) -> list[bytearray]:
    """The content of every process, given how long each is."""
    device, found = collective_device(dist.get_backend_config(), device), [bytearray() for _ in sizes]
    longest = max(sizes)
    width = min(_ROUND_BYTES // len(sizes), longest)
    for start in range(0, longest, width):
        own = torch.frombuffer(bytearray(content[start : start + width].ljust(width)), dtype=torch.uint8).to(device)
        pieces = own.new_empty(len(sizes), width)
        dist.all_gather(list(pieces), own)
        for theirs, piece, size in zip(found, pieces.cpu().numpy(), sizes, strict=True):
            theirs.extend(piece[: max(size - start, 0)].data)
    return found
