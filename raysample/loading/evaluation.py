"""One pass over a plan, with a function's results on the real rows of all ranks put together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from raysample._arrays import Array, Ints, split_by
from raysample._checks import brief
from raysample._seeds import derive_each
from raysample._warnings import warn
from raysample.batching.batch import Batch, joined
from raysample.batching.sharding import RankSpec
from raysample.batching.substitutes import planned_draws
from raysample.loading.batch_specs import BatchSpec
from raysample.loading.containers import map_tensors
from raysample.loading.exchange import exchange, require_group
from raysample.loading.sums import ExactSum
from raysample.loading.transfer import moved
from raysample.plan.lease import Position, position_from
from raysample.plan.plan import Plan, compiled_of
from raysample.plan.state import describe
from raysample.plan.timeline import UnknownPastError
from raysample.sources.fingerprint import digest

EVALUATION_SECONDS = 600
"""How long a rank that has finished its pass waits for the others."""

_UNNAMED = None
"""The name of a metric that is not a dict."""


@dataclass(frozen=True)
class Reduction:
    """A metric over the real rows of all ranks.

    Attributes:
        mean: `total` / `count`, rounded once. NaN if the count is 0.
        total: The sum of the values.
        count: How many rows there were, or the sum of the counts that the metric gave.
        by_source: The same for each source that had rows, by name.
        left_out: How many rows of the pass were bad or excluded, and so are not in these figures.
    """

    mean: float
    total: int | float
    count: int | float
    by_source: dict[str, "Reduction"] = field(default_factory=dict)
    left_out: int = 0


class Pass(NamedTuple):
    """One rank's part of an epoch, yet to be run."""

    batches: Iterable[tuple[BatchSpec, Any]]
    plan: Plan
    start: Position
    rank_spec: RankSpec
    timeout: float
    device: torch.device


def reduce(one_pass: Pass, metric: Callable[[Any], Any]) -> Any:
    """A `Reduction`, or a dict of them if `metric` gives a dict."""
    own: dict[tuple[Any, int], tuple[ExactSum, ExactSum]] = {}
    seen = _Seen()
    for rows, counted, output in _real_outputs(one_pass, metric, seen):
        sources = [(source, counted[where]) for source, where in split_by(rows.source[counted])[0]]
        for name, value in output.items() if isinstance(output, Mapping) else [(_UNNAMED, output)]:
            sums, counts = _terms(name, value, len(rows))
            for source, where in sources:
                total, count = own.get((name, source), (ExactSum(), ExactSum()))
                own[name, source] = total + ExactSum.of(sums[where]), count + ExactSum.of(counts[where])

    found: dict[Any, dict[int, list[tuple[ExactSum, ExactSum]]]] = defaultdict(lambda: defaultdict(list))
    parts, left_out = _of_all_ranks(one_pass, "reduce", own, seen)
    for theirs in parts:
        for (name, source), pair in theirs.items():
            found[name][source].append(pair)
    results = {}
    for name, pairs in found.items():
        by_source = {
            one_pass.plan.names[source]: _reduction(pairs[source], {}, left_out[source]) for source in sorted(pairs)
        }
        results[name] = _reduction([pair for some in pairs.values() for pair in some], by_source, left_out.total())
    if _UNNAMED in results and len(results) > 1:
        raise ValueError("the metric gave a dict for some batches and not for others: give the same kind for all")
    return results.get(_UNNAMED, results)


def gather(one_pass: Pass, predict: Callable[[Any], Any]) -> Any:
    """What `predict` gives for a batch, for all rows, in the order of the sources and their rows."""
    seen = _Seen()
    own = [
        (rows, counted, _kept(output, len(rows))) for rows, counted, output in _real_outputs(one_pass, predict, seen)
    ]
    parts, _ = _of_all_ranks(one_pass, "gather", own, seen)
    batches, counted, outputs = zip(*(each for theirs in parts for each in theirs), strict=True)
    starts = accumulate(map(len, batches), initial=0)
    positions = np.concatenate([start + each for each, start in zip(counted, starts, strict=False)])
    rows = joined(batches).take(positions)
    within = () if rows.offset is None else (rows.offset,)
    return _in_order(outputs, positions[np.lexsort((*within, rows.draw, rows.index, rows.source))])


class _Seen:
    """For each source, how many rows the plan gave a rank, a sum of their hashes, and how many were left out."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = defaultdict(int)
        self.hashes: dict[int, int] = defaultdict(int)
        self.left_out: Counter[int] = Counter()

    def add(self, rows: Batch, *, is_left_out: bool = False) -> None:
        if rows.offset is not None:
            rows = rows.take(np.flatnonzero(rows.offset == 0))
        for source, where in split_by(rows.source)[0]:
            self.counts[source] += len(where)
            self.left_out[source] += is_left_out * len(where)
            self.hashes[source] += _hash_of(rows.index[where])


def _hash_of(rows: Ints) -> int:
    return int(derive_each(0, rows).sum())


def _real_outputs(one_pass: Pass, function: Callable[[Any], Any], seen: _Seen) -> Iterator[tuple[Batch, Ints, Any]]:
    """Each batch's rows, the positions of those that count, and the output. Filler and substitutes do not count."""
    require_group(one_pass.rank_spec)
    _require_whole_epoch(one_pass)
    for batch_spec, batch in one_pass.batches:
        # On filler too: the function may hold a collective, which the other ranks are in.
        output = function(batch)
        rows, counted = batch_spec.rows, np.arange(batch_spec.real)
        for lost in batch_spec.lost:
            seen.add(lost, is_left_out=True)
            is_other = (rows.source != lost.source) | (planned_draws(rows) != planned_draws(lost))
            counted = counted[is_other[counted]]
        if len(counted):
            seen.add(rows.take(counted))
            yield rows, counted, output


def _require_whole_epoch(one_pass: Pass) -> None:
    timeline, (step, epoch) = compiled_of(one_pass.plan).timeline, one_pass.start
    try:
        is_whole = position_from(timeline, timeline.first_step(epoch)).step == step
    except UnknownPastError:
        is_whole = False
    if not is_whole:
        raise RuntimeError(
            f"this loader stands at step {step}, inside epoch {epoch}, so a pass would leave rows out: "
            "evaluate with a loader that has resume=False"
        )


def _of_all_ranks(one_pass: Pass, verb: str, own: Any, seen: _Seen) -> tuple[list[Any], Counter[int]]:
    """What each rank has, and how many rows of each source they have left out."""
    spec = digest(describe(compiled_of(one_pass.plan).spec, {}))
    subject = f"{verb} from step {one_pass.start.step} of {one_pass.plan!r} (digest {spec})"
    letters = exchange((own, seen), subject, one_pass.rank_spec, one_pass.timeout, one_pass.device)
    parts, seens = zip(*letters, strict=True)
    for number, (name, source) in enumerate(compiled_of(one_pass.plan).sources.items()):
        count, length = sum(each.counts[number] for each in seens), len(source)
        chunks = (np.arange(start, min(start + 2**20, length)) for start in range(0, length, 2**20))
        if count != length or (sum(each.hashes[number] for each in seens) - sum(map(_hash_of, chunks))) % 2**64:
            warn(
                f"this pass did not hold every row of source {name!r} once ({count:,} draws of {length:,} rows): "
                + _advice(one_pass.plan)
            )
            break
    left_out: Counter[int] = sum((each.left_out for each in seens), Counter())
    if lost := left_out.total():
        total = sum(count for each in seens for count in each.counts.values())
        message = f"this pass left out {lost:,} of its {total:,} rows, which are excluded or in a rank's loader.errors"
        if lost == total:
            raise RuntimeError(message)
        warn(message)
    return list(parts), left_out


def _advice(plan: Plan) -> str:
    if compiled_of(plan).spec.fills_steps_by_source:
        return (
            "with one_source_per_step and a fixed batch every step is full, so a source's rows are repeated or left "
            "out to fit. Evaluate one plan for each source"
        )
    return "for that, evaluate a plan with no weights, drop_last or skipped steps"


def _terms(name: Any, value: Any, rows: int) -> tuple[Array, Array]:
    what = "the metric" if name is _UNNAMED else f"metric {name!r}"
    if isinstance(value, tuple) and len(value) == 2:
        return _numbers(f"the sums of {what}", value[0], rows), _numbers(f"the counts of {what}", value[1], rows)
    return _numbers(what, value, rows), np.ones(rows, np.int64)


def _numbers(what: str, value: Any, rows: int) -> Array:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().cpu()
        return tensor.double() if tensor.is_floating_point() else tensor  # numpy has no bfloat16.

    try:
        numbers = np.asarray(map_tensors(value, widened))
    except ValueError:  # Ragged.
        numbers = np.asarray(None)
    if numbers.shape != (rows,) or numbers.dtype.kind not in "biuf":
        found = brief(value) if numbers.dtype == object else f"{numbers.dtype} of shape {numbers.shape}"
        raise ValueError(
            f"{what} must be a number for each of the batch's {rows} rows, not {found}: "
            "compute a loss with reduction='none', and for a mean over tokens give each row's (sums, counts)"
        )
    return numbers


def _reduction(pairs: Sequence[tuple[ExactSum, ExactSum]], by_source: dict[str, Reduction], left_out: int) -> Reduction:
    total, count = (sum(terms, ExactSum()) for terms in zip(*pairs, strict=True))
    return Reduction(total.over(count), total.value(), count.value(), by_source, left_out)


class _Square(tuple[Any, ...]):
    """Results for a batch that are as many as its rows, and so could be meant as one for each row."""


class _Unbound(_Square):
    """Such results that are the rows of one tensor."""


def _is_unbound(output: tuple[Any, ...]) -> bool:
    """Whether it is what `unbind()` gives."""
    whole = getattr(output[0], "_base", None)
    if not (isinstance(whole, torch.Tensor) and whole.shape[:1] == (len(output),)):
        return False
    pairs = zip(output, whole.detach(), strict=True)
    return all(isinstance(entry, torch.Tensor) and entry.is_set_to(row) for entry, row in pairs)


def _check_tuples(outputs: Sequence[Any]) -> None:
    """Judged over the whole pass: one batch with another number of rows shows that the entries are results."""
    rows = len(outputs[0])
    found = f"for every batch of {rows} rows predict gave a tuple of {rows} entries of length {rows}"
    advice = "for an entry for each row give a list or one tensor, and for several results a dict"
    if all(isinstance(output, _Unbound) for output in outputs):
        raise ValueError(f"{found}, which are the rows of one tensor, but a tuple means several results: {advice}")
    if rows > 1 and all(isinstance(output, _Square) for output in outputs):
        warn(f"{found}, which were taken as several results for the batch: {advice}")


def _kept(output: Any, rows: int) -> Any:
    """A copy on the CPU: the model may reuse its buffers, and a view would be sent with all that it is a view of."""
    if isinstance(output, Mapping):
        return {name: _kept(value, rows) for name, value in output.items()}
    if _is_strings(output):
        output = list(output)
    if isinstance(output, tuple):
        kind = tuple if len(output) != rows else _Unbound if _is_unbound(output) else _Square
        return kind(_kept(value, rows) for value in output)
    if not isinstance(output, list | np.ndarray | torch.Tensor) or _shape(output)[:1] != (rows,):
        found = f"shape {_shape(output)}" if isinstance(output, list | np.ndarray | torch.Tensor) else brief(output)
        raise ValueError(
            f"predict must give a tensor, an array or a list with an entry for each of the batch's {rows} rows, "
            f"or a dict or tuple of those, not {found}"
            + (": if this list holds several results, give tuple() of it" if isinstance(output, list) else "")
        )
    if isinstance(output, np.ndarray):
        return output.copy()
    copied = map_tensors(output, lambda tensor: tensor.detach().to("cpu", copy=True))
    return map_tensors(copied, lambda value: moved(value, torch.device("cpu")), or_with="to")


def _is_strings(output: Any) -> bool:
    """`default_collate` gives a batch's strings as a tuple, which then has an entry for each row."""
    return type(output) is tuple and bool(output) and all(isinstance(entry, str | bytes) for entry in output)


def _fits(output: Any, rows: int) -> bool:
    """Whether it could be a result for a whole batch."""
    if isinstance(output, list | np.ndarray | torch.Tensor) or _is_strings(output):
        return _shape(output)[:1] == (rows,)
    parts = list(output.values()) if isinstance(output, Mapping) else output if isinstance(output, tuple) else ()
    return bool(parts) and all(_fits(part, rows) for part in parts)


def _shape(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, list | tuple) else tuple(output.shape)


def _form(output: Any) -> str:
    """What must be the same for all batches."""
    if isinstance(output, dict):
        return f"a dict of {sorted(output, key=str)}"
    if isinstance(output, tuple):
        return f"a tuple of {len(output)}"
    return (
        "a list" if isinstance(output, list) else f"a {type(output).__name__} with rows of shape {_shape(output)[1:]}"
    )


def _in_order(outputs: Sequence[Any], order: Ints) -> Any:
    if any(
        isinstance(output, list) for output in outputs
    ):  # A column is a list in the batches where it does not stack.
        outputs = [list(output) if isinstance(output, np.ndarray | torch.Tensor) else output for output in outputs]
    first = outputs[0]
    if len(forms := sorted(set(map(_form, outputs)))) > 1:
        raise ValueError(
            f"predict gave {forms[0]} for one batch and {forms[1]} for another: "
            "if rows differ in length, give a list of them, each without its padding"
        )
    if isinstance(first, dict):
        return {name: _in_order([output[name] for output in outputs], order) for name in first}
    if isinstance(first, tuple):
        _check_tuples(outputs)
        return tuple(_in_order(column, order) for column in zip(*outputs, strict=True))
    if isinstance(first, list):
        entries = [entry for output in outputs for entry in output]
        # Judged over the whole pass: one batch whose rows happen to be as long as it is large proves nothing.
        rows = len(first)
        if rows > 1 and all(len(output) == rows for output in outputs) and all(_fits(each, rows) for each in entries):
            raise ValueError(
                f"for every batch of {rows} rows predict gave a list of {rows} entries of length {rows}, which could "
                "be one for each row or several results for the batch: give several results as a tuple or a dict, "
                "and for rows use torch.stack, or another batch or micro_batch"
            )
        return [entries[position] for position in order.tolist()]
    return np.concatenate(outputs)[order] if isinstance(first, np.ndarray) else torch.cat(list(outputs))[order]
