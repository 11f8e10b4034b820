"""The `MultiEpochsDataLoader` of timm."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from raysample.samplers import checks, passkeys
from raysample.samplers.base import Port
from raysample.samplers.nemo import ConcatDataset
from raysample.samplers.prefetch import Prefetcher

_T = TypeVar("_T")


@dataclasses.dataclass
class _Place:
    """Enough to open a pass again, and how much of it has been delivered."""

    seed: int | None
    """Of this pass, for torch's random samplers."""
    epoch: int | None
    """The sampler's, or the `ConcatDataset`'s."""
    port: dict[str, Any] | None
    """The state from which a ported sampler began."""
    earlier: int = 0
    """Batches that earlier epochs took from an endless sampler."""
    yielded: int = 0


class MultiEpochsDataLoader(DataLoader[_T]):
    """A `DataLoader` whose workers start once and prefetch across the end of an epoch.

    They prefetch from a copy of the sampler, set to the likely next epoch. The real sampler is still asked for every
    epoch, and what was prefetched is used only if it is what that one asks for. A sampler whose `endless` is true
    gives `len()` batches an epoch, and runs on from each epoch into the next.
    """

    @functools.wraps(DataLoader.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._iterable = isinstance(self.dataset, IterableDataset)
        if self._iterable and self.num_workers:
            # With no indices to guess, the workers only persist. DataLoader's __setattr__ guards this attribute.
            self.__dict__["persistent_workers"] = True
        self._keys = self.sampler if self.batch_sampler is None else self.batch_sampler
        self._orderer = passkeys.orderer(self._keys)
        self._endless = bool(getattr(self._orderer, "endless", False))
        self._first_seed = passkeys.draw_seed(self._keys)
        self._prefetcher: Prefetcher | None = None
        self._batches: Iterator[_T] = iter(())
        self._place: _Place | None = None
        self._loaded = self._ended = False

    def __iter__(self) -> Iterator[_T]:  # type: ignore[override]
        previous = self._place
        place = self._standing() if self._loaded else self._upcoming()
        if self._loaded or not (self._endless and previous):
            same_epoch = previous is not None and previous is not place and previous.epoch == place.epoch
            self._batches = self._open(place, (place.epoch or 0) + (not same_epoch))
        self._place, self._loaded, self._ended = place, False, False
        return self._deliver(place)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that counts the batches delivered, not those prefetched. It covers the sampler too."""
        return {**self._settings(), "place": dataclasses.asdict(self._standing())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from the state, unless the sampler is set to another epoch first.

        Skipped rows of a map-style dataset are not read. An iterable one is read again up to the position.
        """
        checks.same_settings(state, self._settings())
        place = _Place(**state["place"])
        if isinstance(self.dataset, ConcatDataset):
            if place.yielded and self.dataset.seed is None:
                raise ValueError("A ConcatDataset with seed=None cannot repeat a pass to resume it. Give it a seed.")
            self.dataset.set_epoch(state["place"]["epoch"])
        elif place.port:
            self._orderer.load_state_dict(place.port)
        elif place.epoch is not None:
            self._orderer.set_epoch(place.epoch)
        self._place, self._loaded, self._ended = place, True, False

    def _settings(self) -> dict[str, Any]:
        return {
            "type": type(self).__name__,
            "sampler": type(self._orderer).__name__,
            "length": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "batch_size": getattr(self._keys, "batch_size", None),
            "drop_last": self.drop_last,
            "num_workers": self.num_workers if self._iterable else None,
            "dataset_seed": self.dataset.seed if isinstance(self.dataset, ConcatDataset) else None,
        }

    def _epoch(self) -> int | None:
        return self.dataset.epoch if isinstance(self.dataset, ConcatDataset) else passkeys.epoch(self._keys)

    def _standing(self) -> _Place:
        """The pass that is under way, or else the next."""
        if self._place is None or self._ended:
            return self._upcoming()
        moves_by_itself = self._endless or (self._iterable and not self._loaded)
        return self._place if moves_by_itself or self._place.epoch == self._epoch() else self._upcoming()

    def _upcoming(self) -> _Place:
        last = self._place
        if last and self._endless:
            return dataclasses.replace(last, earlier=last.earlier + last.yielded, yielded=0)
        seed = last.seed + 1 if last and last.seed is not None else self._first_seed
        return _Place(seed, self._epoch(), self._orderer.opening_state() if isinstance(self._orderer, Port) else None)

    def _open(self, place: _Place, next_epoch: int) -> Iterator[_T]:
        done = place.earlier + place.yielded
        if self._iterable:
            return itertools.islice(super().__iter__(), done, None)
        if place.port and done:
            self._orderer.load_state_dict(place.port)  # The sampler's own state, if loaded too, is further ahead.
        next_seed = None if place.seed is None else place.seed + 1
        self._prefetcher = self._prefetcher or Prefetcher(self)
        return self._prefetcher.load(
            itertools.islice(passkeys.keys(self._keys, place.seed), done, None),
            functools.partial(passkeys.guess, self._keys, self.dataset, next_seed, next_epoch),
        )

    def _deliver(self, place: _Place) -> Iterator[_T]:
        self._check_latest(place)
        try:
            for batch in itertools.islice(self._batches, len(self) - place.yielded if self._endless else None):
                place.yielded += 1
                yield batch
                self._check_latest(place)
        except Exception:
            # An error ends the stream of an endless sampler, so the next iter() has to open it again.
            self._loaded |= self._endless and place is self._place
            raise
        self._ended = True

    def _check_latest(self, place: _Place) -> None:
        if place is not self._place:
            raise RuntimeError(
                "This iterator's workers went to a later iter() of the same MultiEpochsDataLoader. "
                "Use one iterator at a time, or a loader for each."
            )
