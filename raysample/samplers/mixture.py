"""How a `ConcatDataset` divides its datasets between ranks and loader workers, and how often it draws each."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysample.samplers.draws import nothing_to_draw

_TECHNIQUES = ("temperature", "random", "round-robin")


@dataclass(frozen=True)
class Mixture:
    """In its methods, `worker` is one of a rank's `workers` loader workers, or with 0 workers the rank itself."""

    sizes: tuple[int, ...]
    kind: str
    world_size: int
    technique: str
    temperature: float | None
    probabilities: tuple[float, ...] | None

    @classmethod
    def checked(
        cls, sizes: tuple[int, ...], kind: str, world_size: int, technique: str, temperature: Any, probabilities: Any
    ) -> "Mixture":
        """Checks the arguments that the technique uses, and drops the others."""
        if technique not in _TECHNIQUES:
            raise ValueError(f"sampling_technique must be one of {_TECHNIQUES}, but is {technique!r}.")
        temperature = _temperature(temperature) if technique == "temperature" else None
        probabilities = _probabilities(probabilities, len(sizes)) if technique == "random" else None
        return cls(sizes, kind, world_size, technique, temperature, probabilities)

    @property
    def length(self) -> int:
        """Items that each rank yields in a pass."""
        return sum(size // (self.world_size if self.kind == "map" else 1) for size in self.sizes)

    def quota(self, worker: int, workers: int) -> int:
        return len(range(worker, self.length, max(workers, 1)))

    def parts(self, rank: int, worker: int = 0, workers: int = 0) -> list[range]:
        """The rows that a worker holds of each dataset. Iterable ones shard themselves, and count in full."""
        if self.kind == "iterable":
            return [range(size) for size in self.sizes]
        runs = [size // self.world_size for size in self.sizes]
        stops = self.sizes if rank == self.world_size - 1 else [run * (rank + 1) for run in runs]
        return [range(run * rank + worker, stop, max(workers, 1)) for run, stop in zip(runs, stops, strict=True)]

    def shares(self, rank: int, worker: int = 0, workers: int = 0) -> tuple[float, ...] | None:
        """In proportion to what a worker chooses each dataset, or None if it does so in turn."""
        sizes = np.array([len(part) for part in self.parts(rank, worker, workers)])
        drawn = [at for at in range(len(sizes)) if self.probabilities is None or self.probabilities[at] > 0]
        # An iterable dataset's len() may be an estimate, so only reading it shows that it is empty.
        if not sizes[drawn].any() and (self.kind == "map" or self.temperature):
            raise nothing_to_draw(drawn)
        if self.temperature is None:
            return self.probabilities
        powers = np.power(sizes / sizes.sum(), 1 / self.temperature)
        if not powers.any():
            raise ValueError(f"sampling_temperature={self.temperature} rounds every share to 0. Raise it.")
        return tuple((powers / powers.sum()).tolist())


def _temperature(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"sampling_temperature must be a positive number, but is {value!r}.")
    return float(value)


def _probabilities(values: Any, count: int) -> tuple[float, ...]:
    try:
        shares = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        shares = np.empty(0)
    if shares.shape != (count,) or (shares < 0).any() or not 0 < shares.sum() < np.inf:
        raise ValueError(
            f"sampling_technique='random' needs sampling_probabilities: {count} finite numbers, none negative and "
            f"not all 0. They are {values!r}."
        )
    return tuple(shares.tolist())
