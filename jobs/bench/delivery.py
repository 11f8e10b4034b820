"""How quickly rows reach a training loop."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
import ray.train
import ray.train.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

import raysample as rs

WIDTH, WORKERS, SHARE = 128, 2, 256
WAYS = ("raysample", "Ray Data, shuffled", "Ray Data, unshuffled")


def in_a_trainer(rows: int) -> dict[str, float]:
    """Rows a second, over all workers, in a loop that does nothing else: the median of epochs 2 to 4."""
    rs.start_ray(cpus=2 * WORKERS + 2)
    ray.data.DataContext.get_current().enable_progress_bars = False
    blocks = np.array_split(np.arange(rows * WIDTH, dtype=np.int32).reshape(rows, WIDTH), 16)
    data = ray.data.from_numpy(blocks).materialize()
    datasets: list[Any] = [rs.Plan(data, WORKERS * SHARE), data.random_shuffle(), data]
    with tempfile.TemporaryDirectory() as folder, rs.DataConfig() as config:
        ray.train.torch.TorchTrainer(
            _consume,
            train_loop_config={"folder": folder},
            datasets={str(number): dataset for number, dataset in enumerate(datasets)},
            dataset_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()
        return {way: float(Path(folder, str(number)).read_text()) for number, way in enumerate(WAYS)}


def _consume(config: dict[str, Any]) -> None:
    rates: dict[str, list[float]] = {str(number): [] for number in range(len(WAYS))}
    for _, key in itertools.product(range(4), rates):
        shard: Any = ray.train.get_dataset_shard(key)
        torch.distributed.barrier()
        began = time.perf_counter()
        rows = torch.tensor(sum(len(batch["data"]) for batch in shard.iter_torch_batches(batch_size=SHARE)))
        torch.distributed.all_reduce(rows)
        rates[key].append(int(rows) / (time.perf_counter() - began))
    if ray.train.get_context().get_world_rank() == 0:
        for key, found in rates.items():
            Path(config["folder"], key).write_text(str(statistics.median(found[1:])))


class _RowByRow(TensorDataset):
    """A Loader gathers a TensorDataset's batch at once. It cannot know that it might do so for a subclass too."""


def against_a_dataloader(rows: int, workers: int, row_by_row: bool) -> dict[str, float]:
    """Rows a second in batches of 64, over 200 turns each of 50 batches, which evens out a machine's changing load."""
    dataset = (_RowByRow if row_by_row else TensorDataset)(torch.zeros(rows, WIDTH), torch.zeros(rows))
    streams = {
        name: itertools.chain.from_iterable(itertools.repeat(loader))
        for name, loader in _loaders(dataset, workers).items()
    }
    rates: dict[str, list[float]] = {name: [] for name in streams}
    for _, (name, stream) in itertools.product(range(201), streams.items()):
        began = time.perf_counter()
        count = sum(len(inputs) for inputs, _ in itertools.islice(stream, 50))
        rates[name].append(count / (time.perf_counter() - began))
    return {name: statistics.harmonic_mean(found[1:]) for name, found in rates.items()}


class _Slow:
    """A batch takes 32 ms to load."""

    def __len__(self) -> int:
        return 64 * 8

    def __getitem__(self, row: int) -> int:
        time.sleep(0.0005)
        return row


def wait_at_epoch_start() -> dict[str, float]:
    """Seconds that a loop of 50 ms a step waits for an epoch's first batch: the median of epochs 2 to 6."""
    waits = {}
    for name, loader in _loaders(_Slow(), workers=2).items():
        found = []
        for _ in range(6):
            began = time.perf_counter()
            for step, _ in enumerate(loader):
                if not step:
                    found.append(time.perf_counter() - began)
                time.sleep(0.05)
        waits[name] = statistics.median(found[1:])
    return waits


def _loaders(dataset: Any, workers: int) -> dict[str, Iterable[Any]]:
    return {
        "raysample": rs.Loader(rs.Plan(dataset, 64), num_workers=workers, device="cpu"),
        "torch": DataLoader(dataset, 64, shuffle=True, num_workers=workers, persistent_workers=workers > 0),
    }
