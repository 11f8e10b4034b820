"""The loader: one rank's batches of a plan, on its device, and where it stands."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import torch

from raysample import _ray_internals
from raysample._checks import amount, brief, whole
from raysample._process import is_called_from
from raysample.batching.sharding import RankSpec
from raysample.batching.stepper import Stepper, is_packed
from raysample.batching.substitutes import Substitutes
from raysample.loading import dcp, evaluation
from raysample.loading.accelerate_loop import accelerate_state, for_accelerate
from raysample.loading.bad_rows import BadRows
from raysample.loading.batch_specs import BadRow, BatchSpec, BatchSpecs
from raysample.loading.collation import default_collation
from raysample.loading.evaluation import EVALUATION_SECONDS
from raysample.loading.executor import Executor, checked_arguments, executor_for
from raysample.loading.fetching import Fetcher
from raysample.loading.lightning_loop import calling_trainer, for_lightning
from raysample.loading.mesh import data_parallel
from raysample.loading.planner import LocalPlanner
from raysample.loading.prefetch import BatchPrefetcher
from raysample.loading.progress import Progress
from raysample.loading.read_ahead import ReadAhead
from raysample.loading.reader_set import ReaderSet
from raysample.loading.step import Step, required_step
from raysample.loading.target_counts import CountingPrefetcher
from raysample.loading.transfer import own_device
from raysample.plan import state as states
from raysample.plan.changes import Request
from raysample.plan.differences import accepted_names, warn_of_other_sources
from raysample.plan.plan import Plan, compiled_of
from raysample.sources.adapt import open_sources
from raysample.sources.source import Reader
from raysample.storage.disk_cache import DiskCache

CHANGE_SECONDS = 120
"""How long a rank waits for the others to ask for the same change."""

_ALREADY_PREPARED = (
    "a raysample Loader is already sharded and on its device, and is not a DataLoader. prepare_data_loader would "
    "shard it again or read ahead of its step and state: use it as it is. It needs no skip_first_batches either: "
    "its state_dict holds its position, so pass it to accelerator.register_for_checkpointing"
)


class OpenPlan(NamedTuple):
    """A plan, opened in this process."""

    key: str
    stepper: Stepper
    readers: Mapping[str, Reader]
    source_lengths: Mapping[str, int]
    progress: Progress


class _NoSamplerError(ValueError, AttributeError):
    """To code that only looks whether there is a sampler, there is none. Code that needs one is told why."""


class Loader:
    """Yields one rank's micro-batches of a plan, an epoch for each `for` loop, through a torch DataLoader.

    Args:
        plan: The plan.
        rank: This process's rank among those that share each batch. By default, its rank in the job.
        world_size: How many they are. Ranks that form one replica of the model pass the same rank.
        mesh: A torch `DeviceMesh`, in place of those two. Its data-parallel dimensions are found by their names.
        micro_batch: The most rows in one forward pass. A rank's part of a step comes in as many pieces as it takes.
        micro_tokens: The same as a padded size, for a plan whose batch is `Tokens` or `Packed`.
        resume: If False, every loop starts at step 0, or at the epoch given to `set_epoch`. For evaluation.
        accept: Names of the differences that a loaded state may have from this plan, such as "weights".
        device: Where batches go. By default to this process's GPU, if it has one.
        collate_fn: As torch's: it takes a list of samples, and a table's row is a dict. By default tables arrive as a
            dict of tensors, and other sources as torch's `default_collate` makes them. Under `Packed` it takes a list
            of packed rows, each a list of documents.
        seed_samples: Seed torch's, numpy's and Python's generators for each sample, from the plan, so that random
            augmentation is the same on any layout and after a resume. The trainer's own draws are not disturbed.
        on_error: What to do with a row for which your dataset, or a function of a view or of `map_batches`, raises an
            error: "raise" it, "skip" the row, or "replace" it with another. No other row moves.
        max_errors: The most different rows that this loader skips or replaces for an error. None for any number.
        equal_slices: Add filler, so that a micro-batch has as many rows on every rank, as `all_gather` needs.
        count_targets: Count the labels other than -100 of each whole step, over all ranks, for `step.targets` and
            `step.target_scale`. It costs one small all-reduce a step.
        cache_dir: A folder on the node's own disk, in which its processes share what they fetch from remote files.
        cache_limit: The most bytes in it, over all sources. By default a part of the free space. 0 turns it off.
        **arguments: For the DataLoader, such as `num_workers`. Those that would break the order are refused.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        micro_batch: int | None = None,
        micro_tokens: int | float | None = None,
        resume: bool = True,
        accept: str | Iterable[str] = (),
        device: torch.device | str | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        seed_samples: bool = False,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        equal_slices: bool = False,
        count_targets: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | None = None,
        **arguments: Any,
    ) -> None:
        cache = DiskCache(cache_dir, cache_limit)
        self._is_rank_given, self._is_device_given = (rank, world_size, mesh) != (None,) * 3, device is not None
        self._groups: list[Any] | None = None
        if mesh is not None:
            if (rank, world_size) != (None, None):
                raise ValueError("a mesh says what the rank and the world_size are: pass either it or those")
            rank, world_size, self._groups = data_parallel(mesh)
        self._rank_spec = RankSpec.of(rank, world_size, micro_batch, micro_tokens, equal_slices)
        self._restarts_workers = arguments.get("persistent_workers") is False
        arguments = checked_arguments(arguments)
        self._accept = accepted_names(accept)
        self._key, stepper, readers, lengths, self._progress = self._open(plan, bool(resume))
        self._rank_spec.check(stepper)
        warn_of_other_sources(self._accept, readers)
        for reader in readers.values():
            reader.use_cache(cache)
        self._step: Step | None = None
        self._device = own_device() if device is None else torch.device(device)
        self._bad_rows = BadRows(on_error, max_errors, Substitutes(stepper, lengths))
        options = {"seeds_samples": bool(seed_samples), "reports_bad_rows": on_error != "raise"}
        self._readers, self._stepper = self._reader_set(readers, stepper, collate_fn, options), stepper
        self._arguments, self._counts_targets = arguments, bool(count_targets)
        self._prefetcher = self._new_prefetcher()

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, and has nothing under way."""
        return {name: value for name, value in vars(self).items() if name != "_prefetcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prefetcher = self._new_prefetcher()

    @property
    def step(self) -> Step:
        """What was yielded last."""
        return required_step(self._step)

    @property
    def epoch(self) -> int:
        """The epoch of the next step."""
        return self._progress.position.epoch

    @property
    def plan(self) -> Plan:
        """The plan, with the changes made so far."""
        return self._progress.planner.plan()

    @property
    def device(self) -> torch.device:
        """Where the batches go."""
        return self._device

    @property
    def seconds_waited(self) -> float:
        """How long the loop has waited for this loader's batches, in all."""
        return self._prefetcher.seconds_waited

    @property
    def errors(self) -> list[BadRow]:
        """The `source`, `row`, `step` and `cause` of each bad row that this loader's loops have come past."""
        return self._bad_rows.errors

    @property
    def sampler(self) -> NoReturn:
        """Ray's and Accelerate's `prepare_data_loader` ask for these, in order to build another loader of them."""
        raise _NoSamplerError(_ALREADY_PREPARED)

    batch_sampler = dataset = sampler

    def __len__(self) -> int:
        """Yields in the whole of the next step's epoch."""
        return self._progress.yields_in_epoch(self._rank_spec)

    def __iter__(self) -> Iterator[Any]:
        """The rest of this epoch. A step that was left half done starts again."""
        if is_called_from(_ray_internals.DEVICE_WRAPPER):
            raise ValueError(_ALREADY_PREPARED)
        if trainer := calling_trainer():
            return for_lightning(self, trainer)
        if state := accelerate_state():
            return for_accelerate(self._rest_of_epoch(), state, evaluates=not self._progress.resumes)
        return self._batches()

    def peek(self) -> Any:
        """The next micro-batch, without consuming it. Nothing moves, so one rank may do so alone."""
        return self._progress.peek(self._prefetcher)

    def reduce(self, metric: Callable[[Any], Any], *, timeout: float = EVALUATION_SECONDS) -> Any:
        """Run one pass, and return the `.mean`, `.total`, `.count` and `.by_source` of a metric over all ranks' rows.

        `metric(batch)` gives a number for each row, or a pair (sums, counts) of those for a mean over tokens. If it
        gives a dict, so does this. It is called on filler too, which does not count. Sums are exact, so the layout does
        not change them. All ranks must call this, and finish within `timeout` seconds of each other.
        """
        return evaluation.reduce(self._pass(timeout), metric)

    def gather(self, predict: Callable[[Any], Any], *, timeout: float = EVALUATION_SECONDS) -> Any:
        """Run one pass as `reduce` does, and return the predictions of all ranks in dataset order, on the CPU.

        `predict(batch)` gives a tensor, an array or a list with an entry for each row, or a dict or tuple of those.
        """
        return evaluation.gather(self._pass(timeout), predict)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If the next step is in that epoch already, nothing moves: a resume stands."""
        self._progress.set_epoch(whole("epoch", epoch))

    def set_weights(
        self, weights: Mapping[str, float], at: int | None = None, *, timeout: float = CHANGE_SECONDS
    ) -> int:
        """Change the mix from the next step, or from step `at`. Returns the step from which the change holds.

        All ranks must call this at the same point of the loop, within `timeout` seconds. Rank 0's values count.
        """
        return self._change(Request.for_weights(weights, at), timeout)

    def set_batch(self, batch: int | float, at: int | None = None, *, timeout: float = CHANGE_SECONDS) -> int:
        """Change the size of the global batch, as `set_weights` changes the mix."""
        return self._change(Request.for_batch(batch, at), timeout)

    def skip(self, steps: range, *, timeout: float = CHANGE_SECONDS) -> int:
        """Leave out those of these steps that are still to come. All ranks call it, as they do `set_weights`."""
        return self._change(Request.for_skip(steps), timeout)

    def exclude(
        self, rows: Any, source: str | None = None, at: int | None = None, *, timeout: float = CHANGE_SECONDS
    ) -> int:
        """Leave rows of a source out of all later steps, as `on_error` does. `rows` may also be `loader.errors`.

        All ranks call it, as they do `set_weights`. The rows that any of them names are left out.
        """
        return self._change(Request.for_exclusion(rows, source, at), timeout)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, as plain JSON values. It is equal on all ranks, and loads on any number of them."""
        progress = self._progress
        # Before it loads a state, DCP asks for one to see its shape. That must work where the loader waits for one.
        return dcp.for_caller(progress.state, lambda: progress.planner.state(progress.next_step))

    def load_state_dict(self, state: Mapping[str, Any], *, accept: str | Iterable[str] = ()) -> None:
        """Go on from a state. One from another plan or other data is refused, unless `accept` names the difference."""
        state = dcp.unpacked(state)
        states.SavedState.from_dict(state)  # Checked here: to the coordinator, None would mean "from step 0".
        self._progress.restore(state, (*self._accept, *accepted_names(accept)))

    def save(self, directory: str | os.PathLike[str], *, key: str | None = None) -> Path:
        """Write the state into a folder, in a file named after `key`: by default the dataset's in Ray Train."""
        return states.write_file(directory, key or self._key, self._progress.state())

    def load(self, directory: str | os.PathLike[str], *, key: str | None = None) -> None:
        """Go on from the state that `save` wrote into a folder."""
        path = states.local_path(directory, key or self._key)
        if not path.is_file():
            raise ValueError(f"there is no state at {path}: save one with loader.save(), under the same key")
        with path.open("rb") as stream:
            self.load_state_dict(states.read_file(str(path), stream))

    def close(self) -> None:
        """End the subprocesses now, and not when the loader is collected. Another loop would start new ones."""
        self._prefetcher.close()

    def _open(self, plan: Any, resumes: bool) -> OpenPlan:
        if not isinstance(plan, Plan):
            raise ValueError(f"a Loader takes a Plan, as in Loader(Plan(dataset, batch=256)), not {brief(plan)}")
        compiled = compiled_of(plan)
        readers, fingerprints = open_sources(compiled.sources)
        planner = LocalPlanner(compiled, fingerprints, self._rank_spec)
        lengths = {name: len(source) for name, source in compiled.sources.items()}
        return OpenPlan("train", compiled.stepper, readers, lengths, Progress(planner, resumes=resumes))

    def _new_prefetcher(self) -> BatchPrefetcher:
        make_specs = partial(BatchSpecs, self._progress.planner, self._stepper, self._rank_spec)
        read_ahead = ReadAhead(self._stepper, self._rank_spec, self._readers.expect)
        executor = self._executor(self._readers.fetcher, self._arguments)
        parts = make_specs, self._readers, read_ahead, self._bad_rows, executor, self._device
        if self._counts_targets:
            return CountingPrefetcher(self._rank_spec, self._groups, *parts)
        return BatchPrefetcher(*parts)

    def _place(self, rank: int, world_size: int, device: torch.device) -> None:
        """Take the defaults from a trainer, which may have started its processes after this loader was made."""
        theirs = replace(self._rank_spec, rank=rank, world_size=world_size)
        rank_spec = self._rank_spec if self._is_rank_given else theirs
        placed = rank_spec, self._device if self._is_device_given else device
        if placed != (self._rank_spec, self._device):
            self.close()
            self._rank_spec, self._device = placed
            self._progress.planner.place(rank_spec)
            self._prefetcher = self._new_prefetcher()

    def _reader_set(
        self, readers: Mapping[str, Reader], stepper: Stepper, collate_fn: Any, options: Mapping[str, bool]
    ) -> ReaderSet:
        collation = default_collation(collate_fn, readers.values(), as_columns=is_packed(stepper))
        return ReaderSet(readers, collation, stepper, **options)

    def _executor(self, fetcher: Fetcher, arguments: Mapping[str, Any]) -> Executor:
        return executor_for(fetcher, arguments, self._rank_spec.rank)

    def _batches(self) -> Iterator[Any]:
        return (batch for _, batch in self._rest_of_epoch())

    def _rest_of_epoch(self) -> Iterator[tuple[BatchSpec, Any]]:
        if self._restarts_workers:  # So that they see what has been set on the dataset since the last loop.
            self.close()
        for spec_and_batch in self._progress.rest_of_epoch(self._prefetcher):
            self._step = self._progress.last_step
            if spec_and_batch[0].errors:
                self._bad_rows.record(spec_and_batch[0])
            yield spec_and_batch
        if self._restarts_workers:
            self.close()

    def _pass(self, timeout: float) -> evaluation.Pass:
        start, seconds = self._progress.position, amount("timeout", timeout)
        return evaluation.Pass(self._rest_of_epoch(), self.plan, start, self._rank_spec, seconds, self._device)

    def _change(self, request: Request, timeout: float) -> int:
        return self._progress.change(request, amount("timeout", timeout))
