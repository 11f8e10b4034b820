"""The rows of a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raysample._arrays import Array, Ints


@dataclass(frozen=True, eq=False, slots=True)
class Batch:
    """Samples, as arrays with an element for each.

    Attributes:
        index: Its row in its source.
        source: Its source, as a position in `plan.names`.
        draw: How many draws its source gave before it. With the source, this tells it from every other sample of a run.
        length: Its length, if the plan's batch is counted in tokens.
        cuts: Where a global batch would like to be divided, from 0 to its size. A world size that divides the number
            of parts is dealt whole parts.
    """

    index: Ints
    source: Ints
    draw: Ints
    length: Array | None = None
    cuts: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.index)

    def take(self, where: slice | Ints) -> "Batch":
        length = None if self.length is None else self.length[where]
        return Batch(self.index[where], self.source[where], self.draw[where], length)


def joined(batches: Sequence[Batch]) -> Batch:
    lengths = [batch.length for batch in batches if batch.length is not None]
    return Batch(
        np.concatenate([batch.index for batch in batches]),
        np.concatenate([batch.source for batch in batches]),
        np.concatenate([batch.draw for batch in batches]),
        np.concatenate(lengths) if lengths else None,
    )
