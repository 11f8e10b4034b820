"""An overview as one HTML page, with no script and nothing to fetch."""

import posixpath
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from raysample._arrays import Array
from raysample.cli import display
from raysample.cli.change_summary import in_words
from raysample.cli.inspect.charts import Chart, compact
from raysample.cli.inspect.scanning import has_lengths
from raysample.cli.inspect.subject import Subject
from raysample.cli.inspect.survey import Survey
from raysample.plan.plan import compiled_of
from raysample.storage.location import shown

_COLOURS = 10
"""The last is grey, and stands for all the smaller sources where there are more."""
_MOST_MARKS = 60
_MOST_ROWS = 1000
_LENGTH_BINS = 64


def render(answer: dict[str, Any], subject: Subject, found: Survey | None) -> str:
    def as_text(value: Any) -> Any:
        return shown(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, finalize=as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    palette = _Palette(subject.plan.names, found) if found else None
    return environment.from_string((resources.files(__package__) / "report.html").read_text("utf-8")).render(
        answer=answer,
        title=posixpath.basename(answer["path"]),
        facts=display.facts(answer),
        sources=display.source_table(answer),
        changes=display.change_table(answer["changes"]),
        attempts=display.attempt_table(answer["attempts"]),
        charts=list(_charts(answer, subject, found, palette)) if found and palette else [],
        labels=palette.labels if palette else [],
        colours=palette.colours if palette else {},
        most_rows=_MOST_ROWS,
    )


class _Palette:
    def __init__(self, names: tuple[str, ...], found: Survey) -> None:
        drawn = found.rows.sum(0).astype(float)
        self.own = sorted(np.argsort(-drawn, kind="stable")[: _COLOURS - 1].tolist())
        self.rest = sorted(set(range(len(names))) - set(self.own))
        self.labels = [names[number] for number in self.own]
        self.colours = dict.fromkeys(names, _COLOURS - 1) | {
            name: location for location, name in enumerate(self.labels)
        }
        if self.rest:
            self.labels.append(names[self.rest[0]] if len(self.rest) == 1 else f"{len(self.rest):,} other sources")

    def grouped(self, by_source: Array) -> Array:
        values = by_source.astype(float)
        return np.column_stack([values[:, self.own], values[:, self.rest].sum(1)])[:, : len(self.labels)]


def _charts(answer: dict[str, Any], subject: Subject, found: Survey, palette: _Palette) -> Iterator[Chart]:
    plan, edges, steps = subject.plan, found.edges, (found.steps.start, found.steps.stop)
    amounts = palette.grouped(found.tokens if answer["unit"] == "tokens" else found.rows)
    caption = f"Each source's share of the {answer['unit']} drawn. Dashed lines are changes, and gaps skipped steps."
    # Once for a wide screen and once for a narrow one: scaled down that far, its labels could not be read.
    for width in (1090, Chart.width):
        mix = Chart("Mix over time", caption, "step", steps, 1, _percent, width=width, height=280)
        mix.stack(edges, _ratio(amounts, amounts.sum(1, keepdims=True)), palette.labels)
        for change in answer["changes"][:_MOST_MARKS]:
            stop = change["until"] + change.get("skip", 0)
            if change["exact"]:
                mix.step_state(change["at"], stop, f"step {change['at']:,}: {in_words(change)}")
        yield mix

    sizes = palette.grouped(np.array([[len(source) for source in compiled_of(plan).sources.values()]]))
    passes = _ratio(np.vstack([np.zeros_like(sizes), np.cumsum(palette.grouped(found.rows), axis=0)]), sizes)
    caption = "How often each source has been gone through. Above 1, its rows repeat."
    most, second = [*sorted(passes[-1], reverse=True), 0][:2]
    # A tiny source that repeats all the time would flatten the others' lines, so its own leaves the chart.
    top = 2 * max(second, 1) if second and most > 20 * max(second, 1) else most
    chart = Chart("Passes by source", caption, "step", steps, top, compact)
    for colour, label in enumerate(palette.labels):
        chart.line(edges, passes[:, colour], label, colour)
    yield chart

    per_step = _ratio(palette.grouped(found.rows), found.trained[:, None])
    chart = Chart("Rows a step", "The global batch, on average.", "step", steps, per_step.sum(1).max(), compact)
    chart.stack(edges, per_step, palette.labels)
    yield chart

    if has_lengths(plan):
        yield _lengths(compiled_of(plan).stepper, palette)
        padding = _ratio(found.padded - found.tokens.sum(1), found.padded)
        caption = "The part of the global batch that holds no token."
        chart = Chart("Padding", caption, "step", steps, max(padding.max(), 0.01), _percent)
        chart.stack(edges, padding[:, None], ["padding"], _COLOURS - 1)
        yield chart


def _lengths(stepper: Any, palette: _Palette) -> Chart:
    lengths = stepper.lengths
    # A few giants would squeeze all the others into one bar.
    top = float(np.quantile(lengths.joined[:: len(lengths.joined) // 10**6 + 1], 0.995, method="higher")) or 1
    width = top / _LENGTH_BINS if lengths.joined.dtype.kind == "f" else -(-(int(top) + 1) // _LENGTH_BINS)
    edges = (np.arange(int(top // width) + 2) * width).tolist()
    by_source = [np.histogram(np.minimum(lengths[name], top), edges)[0] for name in lengths.names]
    counts = palette.grouped(np.column_stack(by_source))
    caption = f"All rows of the sources. The last bar takes in the longer ones, up to {lengths.longest[2]:,}."
    chart = Chart("Lengths", caption, "length", (0, edges[-1]), counts.sum(1).max(), compact)
    chart.stack(edges, counts, palette.labels)
    return chart


def _ratio(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.where(whole, whole, 1))


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
