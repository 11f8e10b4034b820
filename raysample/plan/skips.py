"""A set of skipped steps."""

import math
from bisect import bisect_left, bisect_right


class Skips:
    def __init__(self) -> None:
        self._edges: list[int] = []
        """Ascending. Skipping starts at every even position, and stops at the next."""

    def copy(self) -> "Skips":
        twin = Skips()
        twin._edges = self._edges[:]
        return twin

    def add(self, steps: range) -> None:
        low, high = bisect_left(self._edges, steps.start), bisect_right(self._edges, steps.stop)
        self._edges[low:high] = [steps.start] * (low % 2 == 0) + [steps.stop] * (high % 2 == 0)

    def free_from(self, step: int) -> tuple[int, float]:
        """The first step from `step` on that is not skipped, and the next after it that is."""
        position = bisect_right(self._edges, step)
        if position % 2:
            step, position = self._edges[position], position + 1
        return step, self._edges[position] if position < len(self._edges) else math.inf
