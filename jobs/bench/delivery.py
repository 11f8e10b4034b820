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
    """Rows a second, over all workers, in the second epoch of a loop that does nothing else."""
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
    for key in map(str, range(len(WAYS))):
        shard: Any = ray.train.get_dataset_shard(key)
        for _ in range(2):
            torch.distributed.barrier()
            began = time.perf_counter()
            rows = torch.tensor(sum(len(batch["data"]) for batch in shard.iter_torch_batches(batch_size=SHARE)))
            torch.distributed.all_reduce(rows)
        if ray.train.get_context().get_world_rank() == 0:
            Path(config["folder"], key).write_text(str(int(rows) / (time.perf_counter() - began)))


def against_a_dataloader(rows: int, workers: int) -> dict[str, float]:
    """Rows a second of a TensorDataset in batches of 64: the median of nine epochs each, taken in turns."""
    loaders = _loaders(TensorDataset(torch.zeros(rows, WIDTH), torch.zeros(rows)), workers)
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _, (name, loader) in itertools.product(range(10), loaders.items()):
        began = time.perf_counter()
        rates[name].append(sum(len(inputs) for inputs, _ in loader) / (time.perf_counter() - began))
    return {name: statistics.median(found[1:]) for name, found in rates.items()}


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
