"""The sampler that a `Ported` plan's records describe. A stored name only chooses among the built-in classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import raysample as rs
from raysample.plan.spec import PlanSpec

_KIND = re.compile(r"(.+?) of \[.*\]", re.DOTALL)
_BATCHING = re.compile(r"batch=\d+, ranks=(\d+), ranks_per_node=(\d+), loader_workers=(\d+)")
_DIGEST_FIELD = re.compile(r"sampler-[0-9a-f]{8}\.order")
_TORCH, _CONCAT = "torch's DistributedSampler", "ConcatDataset"


@dataclass(frozen=True)
class StoredSampler:
    name: str
    ranks: int
    ranks_per_node: int
    loader_workers: int
    arguments: dict[str, Any]
    """One that is no number, truth value or text is there as the text of its digest."""

    @classmethod
    def of(cls, spec: PlanSpec) -> "StoredSampler | None":
        """None for a native order."""
        kind = _KIND.fullmatch(str(spec.properties.get("kind")))
        layout = _BATCHING.fullmatch(str(spec.properties.get("batching")))
        if not (kind and layout):
            return None
        return cls(kind[1], int(layout[1]), int(layout[2]), int(layout[3]), dict(spec.properties.get("arguments", {})))

    def order(self, spec: PlanSpec, fingerprints: Mapping[str, str | None], data: Mapping[str, Any]) -> Any:
        """The `Ported` over these sources. Raises ValueError if the records do not settle what it gave."""
        sampler = None if digest_fields(spec) else _built_in(self.name)  # Users' classes often have the ports' names.
        if sampler is None:
            raise ValueError(f"its order comes from your own {self.name}, and no code is stored with a run")
        arguments = dict(self.arguments)
        if digested := [key for key, value in arguments.items() if type(value) is str and key != "sampling_technique"]:
            raise ValueError(f"only a digest is stored of what {self.name} was given as {' and '.join(digested)}")
        if self.name == _CONCAT and not any(fingerprints.values()) and self._has_epoch_of_iterables(spec):
            raise ValueError("its datasets may be iterable ones, whose order only they can give")
        if arguments.get("sampling_technique") == "random":
            arguments["sampling_probabilities"] = spec.shares(spec.settings)
        layout = {"ranks": self.ranks, "ranks_per_node": self.ranks_per_node, "loader_workers": self.loader_workers}
        return rs.Ported(sampler, data if self.name == _CONCAT else data[spec.names[0]], **layout, **arguments)

    def _has_epoch_of_iterables(self, spec: PlanSpec) -> bool:
        """Each rank draws their whole length in an epoch, where it draws its share of map-style datasets."""
        rows = sum(spec.properties[f"{name}.length"] for name in spec.names)
        return not self.loader_workers and abs(spec.settings.epoch_length - rows * self.ranks) < spec.settings.batch


def digest_fields(spec: PlanSpec) -> set[str]:
    """A user's own sampler has one, for its first epoch. Its name follows the seed, the length and the arguments."""
    return set(filter(_DIGEST_FIELD.fullmatch, spec.properties))


def _built_in(name: str) -> type | None:
    import torch.utils.data

    from raysample.samplers import ConcatDataset
    from raysample.samplers.base import Port

    if isinstance(found := getattr(rs.samplers, name, None), type) and issubclass(found, Port):
        return found
    return {_TORCH: torch.utils.data.DistributedSampler, _CONCAT: ConcatDataset}.get(name)
