"""The loader that a shard makes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from raysample.batching.stepper import Stepper, is_packed
from raysample.data.lazy_dataset import LazyReader
from raysample.data.mapping import MapBatches, Mapped
from raysample.data.pipeline import PipelineExecutor
from raysample.data.stages import ClusterReader
from raysample.loading.batch_specs import BatchSpec
from raysample.loading.collation import Collation, default_collation
from raysample.loading.executor import Executor
from raysample.loading.fetching import Fetcher
from raysample.loading.loader import Loader, OpenPlan
from raysample.loading.progress import Progress
from raysample.loading.reader_set import ReaderSet
from raysample.sources.source import Reader
from raysample.train.ray_style import FillerWatch, RayStyle, WatchedStep, require_plans_batch


@dataclass
class ShardPositions:
    """What a shard answers from. Its loaders hold this and not the shard, which holds one of them."""

    training: Progress | None = None
    """The one that all resuming loaders share."""
    latest: Progress | None = None
    """That of the loader that yielded last, until an evaluation is over."""
    batches: int = 0
    rows: int = 0
    seconds_waited: float = 0
    """These three are over all its loaders."""
    filler: FillerWatch = field(default_factory=FillerWatch)


class ShardLoader(Loader):
    """A `Loader` whose steps come from the coordinator, and whose batches may be made on the cluster's CPUs."""

    def __init__(
        self,
        open_plan: Callable[[bool, tuple[str, ...]], OpenPlan],
        current: ShardPositions,
        style: RayStyle | None,
        map_batches: Any = None,
        **arguments: Any,
    ) -> None:
        self._current, self._style, self._seconds_counted = current, style, 0.0
        self._map_batches = None if map_batches is None else MapBatches.of(map_batches)
        self._uses_cluster, self._has_workers = map_batches is not None, bool(arguments.get("num_workers"))
        super().__init__(open_plan, **arguments)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        """Left to `len`, this would ask the coordinator, and be false in an epoch that is skipped."""
        return True

    def require_batch(self, arguments: Mapping[str, Any]) -> None:
        """Refuse Ray's `batch_size` and `drop_last`, unless they are what the plan gives anyway."""
        require_plans_batch(arguments, self.plan, self._progress.position.step, self._rank_spec.world_size)

    def _open(self, plan: Any, resumes: bool) -> OpenPlan:
        opened: OpenPlan = plan(resumes, self._accept)
        return opened

    def _reader_set(
        self, readers: Mapping[str, Reader], stepper: Stepper, collate_fn: Any, options: Mapping[str, bool]
    ) -> ReaderSet:
        is_mapped = self._map_batches is not None
        collation: Collation = (
            self._style.collation()
            if self._style
            else default_collation(collate_fn, readers.values(), as_columns=is_mapped or is_packed(stepper))
        )
        if self._map_batches:
            collation = Mapped(self._map_batches, collation)
        lazy = {name: ClusterReader(each) for name, each in readers.items() if isinstance(each, LazyReader)}
        if lazy and not self._has_workers:
            readers, self._uses_cluster = {**readers, **lazy}, True
        # A table stays here, where it is in memory already. Other datasets do their reading in the pipeline.
        return ReaderSet(readers, collation, stepper, keeps_tables=self._uses_cluster, **options)

    def _executor(self, fetcher: Fetcher, arguments: Mapping[str, Any]) -> Executor:
        if self._uses_cluster:
            return PipelineExecutor(fetcher, self._map_batches, arguments, self._rank_spec.world_size)
        return super()._executor(fetcher, arguments)

    def _rest_of_epoch(self) -> Iterator[tuple[BatchSpec, Any]]:
        current, progress = self._current, self._progress
        try:
            for spec_and_batch in super()._rest_of_epoch():
                current.latest = progress
                if self._style:
                    self._step = progress.last_step = WatchedStep(spec_and_batch[0], current.filler)
                current.batches, current.rows = current.batches + 1, current.rows + spec_and_batch[0].real
                current.seconds_waited += self.seconds_waited - self._seconds_counted
                self._seconds_counted = self.seconds_waited
                yield spec_and_batch
                if self._style:
                    current.filler.after(spec_and_batch[0])
        finally:
            if current.latest is progress:
                current.latest = current.training or progress
