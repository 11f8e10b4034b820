"""Steps of rows of similar lengths, under a budget on their padded size."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from raysample._arrays import Ints
from raysample._checks import brief, whole
from raysample.batching.batch import Batch

LARGEST_WINDOW = 2**24


@dataclass(frozen=True, eq=False)
class Tokens:
    """A global batch of as many rows as fit a budget: rows x longest row <= budget.

    Args:
        budget: In the unit of the lengths, which may be tokens, seconds or anything else.
        lengths: An array with the length of each row; the name of a column that holds it, or holds the lists, texts
            or bytes themselves; or, for a mix, a dict with one of those for each source.
        window: The most draws that are sorted together. More of them pad less, and take longer to plan.
        too_long: Whether to "refuse" a plan with a row that exceeds the budget, or give such a row a step "alone".
    """

    budget: int | float
    lengths: Any
    _: KW_ONLY
    window: int = 65_536
    too_long: Literal["refuse", "alone"] = "refuse"

    def __post_init__(self) -> None:
        vars(self).update(budget=amount("budget", self.budget), window=whole("window", self.window, 1, LARGEST_WINDOW))
        if self.too_long not in ("refuse", "alone"):
            raise ValueError(f"too_long must be 'refuse' or 'alone', not {brief(self.too_long)}")


def amount(name: str, value: Any) -> int | float:
    """A positive, finite number, as an int if it is whole."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {brief(value)}")
    return int(float(value)) if float(value).is_integer() else float(value)


@dataclass(frozen=True)
class SimilarLengths:
    """A `Grouping`: from the longest row down, each step takes as many as its first row allows."""

    longest: tuple[str, int, int | float] | None
    """The row that no budget may be below, if there is such a rule."""

    def check(self, size: int | float) -> None:
        if self.longest and self.longest[2] > size:
            name, row, length = self.longest
            raise ValueError(
                f"row {row} of source {name!r} has length {length}, which exceeds the budget of {size}: "
                "raise the budget, shorten the row, or pass too_long='alone' to give such rows a step each"
            )

    def group(self, draws: Batch, size: int | float, *, by_source: bool) -> tuple[Batch, Ints]:
        assert draws.length is not None
        kinds = draws.source if by_source else np.zeros_like(draws.source)
        order = np.lexsort((-draws.length, kinds))
        # Empty rows count as the shortest that is not, or there would be no end to how many fit.
        shortest = draws.length.min(where=draws.length > 0, initial=math.ceil(size))
        fitting = np.clip(size // np.maximum(draws.length[order], shortest), 1, len(order)).astype(np.int64)
        ends = np.minimum(np.arange(len(order)) + fitting, np.cumsum(np.bincount(kinds))[kinds[order]])
        cuts = [0]
        while cuts[-1] < len(order):
            cuts.append(ends.item(cuts[-1]))
        # Inside a step the rows go back to their random order, so that no rank always gets the longest.
        steps = np.empty_like(order)
        steps[order] = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
        return draws.take(np.argsort(steps, kind="stable")), np.array(cuts)
