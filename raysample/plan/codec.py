"""The plan's records as JSON values, and back. States and journals are built from these, so their keys are fixed."""

from dataclasses import fields
from typing import Any

from raysample._checks import whole
from raysample.batching.course import Mark, Tuning
from raysample.batching.tokens import amount
from raysample.order.blend import Blend
from raysample.order.weights import Weights
from raysample.plan.changes import Edit
from raysample.plan.outline import Rules
from raysample.plan.timeline import Stage

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What the functions that read raise when they are given anything else."""

_WIDEST = 2**127


def plain(value: Any) -> Any:
    """A dataclass as dicts and lists that share nothing with it."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return {field.name: plain(getattr(value, field.name)) for field in fields(value)}


def read_tuning(data: Any) -> Tuning:
    return Tuning(**_read_settings({field.name: data[field.name] for field in fields(Tuning)}))


def read_edit(data: Any) -> Edit:
    if data["by"] not in ("schedule", "loop", "outside"):
        raise ValueError(f"unknown author {data['by']!r}")
    return Edit(whole("at", data["at"]), data["by"], _read_settings(data["values"]), whole("skip", data["skip"]))


def read_stage(data: Any) -> Stage:
    mark = data["mark"]
    step, epoch, offset = (whole(name, mark[name]) for name in ("step", "epoch", "offset"))
    blend = mark["blend"] and _read_blend(mark["blend"])
    return Stage(
        Mark(step, epoch, offset, read_tuning(mark["tuning"]), blend, _integers("memo", mark["memo"], -_WIDEST)),
        read_tuning(data["wanted"]),
        _read_settings(data["held"]),
        whole("seen", data["seen"]),
        whole("trail", data["trail"], most=_WIDEST),
        {name: whole("a place", place, most=_WIDEST) for name, place in data["retired"].items()},
    )


def read_rules(data: Any) -> Rules:
    means = data["row_tokens"] and {name: (top, bottom) for name, (top, bottom) in data["row_tokens"].items()}
    schedule = tuple(map(read_edit, data["schedule"]))
    return Rules(tuple(data["names"]), read_tuning(data["tuning"]), dict(data["traits"]), means, schedule)


def _integers(name: str, values: Any, least: int = 0) -> tuple[int, ...]:
    return tuple(whole(name, value, least, _WIDEST) for value in values)


def _read_weights(data: Any) -> Weights:
    weights = {name: whole("a weight", weight) for name, weight in sorted(data.items())}
    if not any(weights.values()):
        raise ValueError("no weight is positive")
    return weights


def _read_settings(data: Any) -> dict[str, Any]:
    readers: dict[str, Any] = {
        "seed": lambda seed: whole("seed", seed, -_WIDEST, _WIDEST),
        "batch": lambda batch: amount("batch", batch),
        "epoch_length": lambda length: whole("epoch_length", length, 1),
        "weights": _read_weights,
    }
    return {name: None if value is None else readers[name](value) for name, value in data.items()}


def _read_blend(data: Any) -> Blend:
    names = tuple(data["names"])
    weights = _integers("weights", data["weights"])
    places, credit = (_integers(name, data[name], -_WIDEST) for name in ("places", "credit"))
    if not len(names) == len(weights) == len(places) == len(credit) or not any(weights):
        raise ValueError("the mix does not have a weight, a place and a credit for each source")
    return Blend(
        names, weights, places, credit, whole("stride", data["stride"], 1), whole("turns", data["turns"], most=_WIDEST)
    )
