"""The `MultiEpochsDataLoader` of timm."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from raysample._default_device import cpu_as_default
from raysample.samplers import checks, passkeys
from raysample.samplers.base import Port
from raysample.samplers.lookahead import Prefetcher
from raysample.samplers.nemo import ConcatDataset
from raysample.sources.generators import borrowed_generators

_T = TypeVar("_T")
_END: Any = object()


@dataclasses.dataclass
class _PassState:
    """Enough to open a pass again, and how much of it has been delivered."""

    generator: str | None
    """The state from which the sampler's generator began. The global one's is kept only once it has been drawn from."""
    seeds_workers: bool
    """Whether a seed for the workers is drawn between that state and the pass."""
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
        if not (self._iterable or self.in_order):
            checks.no_effect("a state counts batches, so they always come in order: leave it out", in_order=False)
        if self._iterable and self.num_workers:
            # With no indices to guess, the workers only persist. DataLoader's __setattr__ guards this attribute.
            self.__dict__["persistent_workers"] = True
        self._keys: Iterable[Any] = self.sampler if self.batch_sampler is None else self.batch_sampler
        self._orderer = passkeys.orderer(self._keys)
        self._endless = bool(getattr(self._orderer, "endless", False))
        is_given = any(self.sampler is argument for argument in (*args, *kwargs.values()))
        if isinstance(self.sampler, RandomSampler) and not is_given and self.generator is None:
            # shuffle=True. With a generator of its own, the next pass can be foreseen whatever the loop draws.
            self.sampler.generator = torch.Generator().manual_seed(passkeys.draw_seed(None))
        self._prefetcher: Prefetcher | None = None
        self._batches: Iterator[_T] = iter(())
        self._pass_state: _PassState | None = None
        self._loaded = self._ended = False

    def __iter__(self) -> Iterator[_T]:  # type: ignore[override]
        previous = self._pass_state
        pass_state = self._standing() if self._loaded else self._upcoming()
        if self._loaded or not (self._endless and previous):
            same_epoch = previous is not None and previous is not pass_state and previous.epoch == pass_state.epoch
            with self._default_device():
                self._batches = self._open(pass_state, (pass_state.epoch or 0) + (not same_epoch))
        self._pass_state, self._loaded, self._ended = pass_state, False, False
        return self._deliver(pass_state)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that counts the batches delivered, not those prefetched. It covers the sampler too."""
        return {**self._settings(), "place": dataclasses.asdict(self._standing())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from the state, unless the sampler is set to another epoch first.

        Skipped rows of a map-style dataset are not read. An iterable one is read again up to the position.
        """
        checks.same_settings(state, self._settings())
        checks.has_fields(state, "place")
        fields = [field.name for field in dataclasses.fields(_PassState)]
        checks.has_fields(state["place"], *fields)
        pass_state = _PassState(**{name: state["place"][name] for name in fields})
        if isinstance(self.dataset, ConcatDataset):
            if pass_state.yielded and self.dataset.seed is None:
                raise ValueError("A ConcatDataset with seed=None cannot repeat a pass to resume it. Give it a seed.")
            self.dataset.set_epoch(state["place"]["epoch"])
        elif pass_state.port:
            self._orderer.load_state_dict(pass_state.port)
        elif pass_state.epoch is not None:
            self._orderer.set_epoch(pass_state.epoch)
        self._pass_state, self._loaded, self._ended = pass_state, True, False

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

    def _standing(self) -> _PassState:
        """The pass that is under way, or else the next."""
        if self._pass_state is None or self._ended:
            return self._upcoming()
        moves_by_itself = self._endless or (self._iterable and not self._loaded)
        return self._pass_state if moves_by_itself or self._pass_state.epoch == self._epoch() else self._upcoming()

    def _upcoming(self) -> _PassState:
        last = self._pass_state
        if last and self._endless:
            return dataclasses.replace(last, earlier=last.earlier + last.yielded, yielded=0)
        own = self._own_generator()
        port = self._orderer._opening_state() if isinstance(self._orderer, Port) else None
        return _PassState(
            passkeys.saved(own) if own else None, not (last and self.persistent_workers), self._epoch(), port
        )

    def _own_generator(self) -> torch.Generator | None:
        source = passkeys.generator(self._keys)
        return None if source is torch.default_generator else source

    def _open(self, pass_state: _PassState, next_epoch: int) -> Iterator[_T]:
        done = pass_state.earlier + pass_state.yielded
        if self._iterable:
            return itertools.islice(super().__iter__(), done, None)
        if pass_state.port and done:
            self._orderer.load_state_dict(pass_state.port)  # The sampler's own state, if loaded too, is further ahead.
        own = self._own_generator()
        if own and pass_state.generator:
            passkeys.restore(own, pass_state.generator)
        self._prefetcher = self._prefetcher or Prefetcher(self)
        keys = iter(self._keys)
        if pass_state.seeds_workers:
            passkeys.draw_seed(self.generator)
            pass_state.seeds_workers, pass_state.generator = False, passkeys.saved(own) if own else None
        # Nothing here may refer to this loader: in a cycle, its workers would outlive it.
        return self._prefetcher.load(
            itertools.islice(_recorded(keys, passkeys.generator(self._keys), pass_state), done, None),
            functools.partial(
                passkeys.guess, self._keys, self.dataset, self.generator, not self.persistent_workers, next_epoch
            ),
        )

    def _deliver(self, pass_state: _PassState) -> Iterator[_T]:
        self._check_latest(pass_state)
        try:
            batches = itertools.islice(self._batches, len(self) - pass_state.yielded if self._endless else None)
            while True:
                with self._default_device():
                    if (batch := next(batches, _END)) is _END:
                        break
                pass_state.yielded += 1
                yield batch
                self._check_latest(pass_state)
        except Exception:
            # An error ends the stream of an endless sampler, so the next iter() has to open it again.
            self._loaded |= self._endless and pass_state is self._pass_state
            raise
        self._ended = True

    def _default_device(self) -> AbstractContextManager[Any]:
        """The CPU, unless a generator of another device was given, which torch takes only under that default."""
        given = self.generator or passkeys.generator(self._keys)
        return nullcontext() if given and given.device.type != "cpu" else cpu_as_default()

    def _check_latest(self, pass_state: _PassState) -> None:
        if pass_state is not self._pass_state:
            raise RuntimeError(
                "This iterator's workers went to a later iter() of the same MultiEpochsDataLoader. "
                "Use one iterator at a time, or a loader for each."
            )


def _recorded(keys: Iterator[Any], source: torch.Generator | None, pass_state: _PassState) -> Iterator[Any]:
    """Notes the generator's state when the first key is asked for, which is when a sampler draws its order."""
    if source is torch.default_generator and pass_state.generator:
        with borrowed_generators():  # A resumed pass. The global generator is the trainer's to restore.
            passkeys.restore(source, pass_state.generator)
            keys = itertools.chain(list(itertools.islice(keys, 1)), keys)
    elif source:
        pass_state.generator = passkeys.saved(source)
    yield from keys
