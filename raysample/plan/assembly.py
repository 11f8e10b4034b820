"""Puts an order and a batch together into an outline."""

from dataclasses import replace
from typing import Any

from raysample._checks import brief, whole
from raysample.batching.course import Course, Tuning
from raysample.batching.fixed import LARGEST_BATCH, FixedCourse
from raysample.batching.lengths import Lengths
from raysample.batching.tokens import SimilarLengths, Tokens
from raysample.batching.windowed import WindowedCourse
from raysample.order.mix import Mix, epoch_length, opening_weights
from raysample.order.orders import as_order
from raysample.order.stream import Stream
from raysample.order.weights import to_integers
from raysample.plan.outline import Outline, Outliner, Rules

ONLY_SOURCE = "data"
"""The name of the source of a plan that is not a mix."""


def assemble(data: Any, batch: Any, seed: int, drop_last: bool) -> Outline:
    if isinstance(data, Outliner):
        return data._outline(batch, seed, drop_last)
    if not isinstance(batch, Tokens):
        batch = whole("batch, unless it is Tokens or Packed,", batch, 1, LARGEST_BATCH)
    elif drop_last:
        raise ValueError(
            f"drop_last has no meaning with {type(batch).__name__}, whose steps all differ in size: leave it out"
        )
    mix = data if isinstance(data, Mix) else None
    orders = mix.orders if mix else {ONLY_SOURCE: as_order(ONLY_SOURCE, data)}
    sources = {name: order.source for name, order in orders.items()}
    stream = Stream({name: order.walk for name, order in orders.items()})
    by_step = bool(mix and mix.one_source_per_step)

    traits: dict[str, Any] = {
        "kind": ("Mix, one source a step" if by_step else "Mix") if mix else "one source",
        "drop_last": drop_last,
    }
    for name, order in orders.items():
        traits |= {f"{name}.length": order.source.length, f"{name}.order": order.walk.describe()}
    course: Course
    lengths = None
    if isinstance(batch, int):
        size, course = batch, FixedCourse(stream, drop_last, by_step)
        traits["batching"] = "rows"
    else:
        lengths = Lengths.read(batch.lengths, sources)
        grouping = SimilarLengths(lengths.longest() if batch.too_long == "refuse" else None)
        size, course = batch.budget, WindowedCourse(stream, lengths, grouping, batch.window, by_step)
        traits |= {"batching": "Tokens", "window": batch.window}
        traits |= {f"{name}.lengths": lengths.digest(name) for name in orders}

    rules = Rules(stream.names, Tuning(seed, size, stream.walks[0].length, None), traits)
    outline = Outline(rules, course, sources)
    return _weighted(outline, mix, lengths) if mix else outline


def _weighted(outline: Outline, mix: Mix, lengths: Lengths | None) -> Outline:
    rules = outline.rules
    sizes = {name: order.walk.length for name, order in mix.orders.items()}
    if mix.unit == "tokens":
        if lengths is None:
            raise ValueError("a mix whose weights count tokens needs lengths: make the batch Tokens or Packed")
        means = {name: lengths.total(name) / source.length for name, source in outline.sources.items()}
        if empty := [name for name, mean in means.items() if not mean]:
            raise ValueError(f"the weights count tokens, but every row of {brief(empty)} has length 0")
        rules = replace(rules, row_tokens={name: mean.as_integer_ratio() for name, mean in means.items()})
        sizes = to_integers({name: size * means[name] for name, size in sizes.items()})
    weights = opening_weights(mix, sizes)
    in_rows = rules.in_rows(weights)
    tuning = replace(rules.tuning, weights=in_rows, epoch_length=epoch_length(mix, in_rows))
    return replace(outline, rules=replace(rules, tuning=tuning), weights=weights)
