"""What the tests of lazy Datasets share."""

import random

import numpy as np
import ray.data
import torch
from PIL import Image

import raysample as rs
from raysample.train.shard_loader import ShardLoader, ShardPositions


class Piped(ShardLoader):
    """A shard's loader with a planner of its own, which spares a test the start of a trainer."""

    _open = rs.Loader._open

    def __init__(self, plan, **arguments):
        super().__init__(plan, ShardPositions(), None, **arguments)


def write_images(folder, count=6):
    """In folders by class, of several sizes."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"kind={'ab'[number % 2]}" / f"{number:03}.{'png' if number % 3 else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8 + number % 4, 9, 3), dtype=np.uint8)).save(path)
    return str(folder)


def noisy(row):
    return row | {"noise": random.random() + np.random.random() + torch.rand(()).item()}


def in_ray(dataset):
    """Ray's own rows, made on one CPU, since each new process takes seconds to start."""
    dataset.context.execution_options.preserve_order = True
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=1)
    return dataset.take_all()


def spelt(value):
    """A value with its types, in a form that compares."""
    if isinstance(value, dict):
        return {name: spelt(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [*map(spelt, value)]
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value).__name__, str(value.dtype), repr(value.tolist())
    return type(value).__name__, repr(value)


def rows_of(source):
    return [source[row] for row in range(len(source))]


def values_by_step(loader, epochs=1, column="noise"):
    found = {}
    for _ in range(epochs):
        for batch in loader:
            found.setdefault(loader.step.number, []).extend(batch[column][loader.step.mask].tolist())
    return found
