"""How quickly batches reach the GPU, and how much of that time a training step hides.

Without a GPU it runs at a small size on the CPU, which shows only that it works. CUDA is started in the forked
processes alone, since none could use it after its parent had.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import Clock, each_row_once, forked, take_turns
from tables import BARE, OURS, duration, rounded, table
from torch.utils.data import DataLoader, Dataset

import raysample as rs

Batch = tuple[torch.Tensor, torch.Tensor]
"""Images, and the numbers of their rows."""


class Work(NamedTuple):
    device: str
    name: str
    batches: int
    shape: tuple[int, ...]
    """Of a batch of bytes."""
    side: int
    """Of the matrices that a step multiplies."""
    workers: int

    @property
    def rows(self) -> int:
        return self.batches * self.shape[0]


def _work() -> Work:
    if torch.cuda.is_available():
        return Work("cuda", torch.cuda.get_device_name(), 200, (256, 3, 224, 224), 8192, 4)
    return Work("cpu", "the CPU, so these figures say nothing of transfer", 8, (16, 3, 32, 32), 64, 1)


class _Images(Dataset[Batch]):
    """Reading costs next to nothing: every batch has the same images."""

    def __init__(self, work: Work) -> None:
        self._rows, self._images = work.rows, torch.ones(work.shape, dtype=torch.uint8)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> Batch:
        return self._images[0], torch.tensor(row)

    def __getitems__(self, rows: list[int]) -> Batch:
        return self._images, torch.tensor(rows)


def _as_it_is(batch: Any) -> Any:
    return batch


def _ours(work: Work, workers: int) -> Callable[[], Iterable[Batch]]:
    loader = rs.Loader(rs.Plan(_Images(work), work.shape[0]), collate_fn=_as_it_is, num_workers=workers)
    return lambda: loader


def _torchs(work: Work, workers: int) -> Callable[[], Iterable[Batch]]:
    loader = DataLoader(
        _Images(work),
        work.shape[0],
        shuffle=True,
        collate_fn=_as_it_is,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=work.device == "cuda",
    )
    move = partial(torch.Tensor.to, device=work.device, non_blocking=True)
    return lambda: ((move(images), move(rows)) for images, rows in loader)


def _already_there(work: Work) -> Callable[[], Iterable[Batch]]:
    images = torch.ones(work.shape, dtype=torch.uint8, device=work.device)
    batches = [(images, rows) for rows in torch.arange(work.rows, device=work.device).view(work.batches, -1)]
    return lambda: batches


def _second_epoch(work: Work, make: Callable[[Work], Callable[[], Iterable[Batch]]], products: int) -> Iterator[Any]:
    """The first starts CUDA and the subprocesses, and fills torch's caches of memory."""
    epoch, matrix = make(work), torch.ones(work.side, work.side, dtype=torch.bfloat16, device=work.device)
    for is_timed in False, True:
        if is_timed:
            yield Clock.START
        for images, rows in epoch():
            images.max()
            for _ in range(products):
                matrix @ matrix
            if is_timed:
                yield rows
        torch.get_device_module(work.device).synchronize()
    yield Clock.STOP


def to_the_gpu() -> str:
    work = forked(_work)
    makers: dict[str, Any] = {f"{BARE} loop, with the batch on the device": _already_there}
    for workers in 0, work.workers:
        makers[f"{OURS}, `num_workers={workers}`"] = partial(_ours, workers=workers)
        makers[f"torch `DataLoader`, pinned, `num_workers={workers}`"] = partial(_torchs, workers=workers)

    def seconds_a_batch(products: int) -> dict[str, float]:
        ways = {name: partial(_second_epoch, work, make, products) for name, make in makers.items()}
        found = take_turns(ways, lambda batches: each_row_once(work.rows)([rows.cpu() for rows in batches]))
        return {name: work.shape[0] / figures.per_second for name, figures in found.items()}

    idle, busy, size = seconds_a_batch(0), seconds_a_batch(8), torch.Size(work.shape).numel()
    rows = [
        (name, "" if name.startswith(BARE) else rounded(size / idle[name] / 1e9), duration(busy[name])) for name in idle
    ]
    return f"On {work.name}.\n\n" + table(["Reader", "GB a second, with no step", "A batch, with a step"], rows)
