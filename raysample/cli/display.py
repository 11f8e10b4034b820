"""Each kind of answer, for a terminal."""

import json
import math
import time
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from raysample.cli import terminal
from raysample.cli.change_summary import in_words, percent, step_in_words
from raysample.plan.descriptions import read_description

Answer = Mapping[str, Any]

_ROWS = 64
_LIST = 20
_CHARACTERS = 160
_LEAST_CHARACTERS = 48
"""For each column of a row, however many there are."""


def show(answer: Answer, *, as_json: bool, full: bool = False) -> None:
    if as_json:
        print(json.dumps(answer, allow_nan=False))
        return
    views = {"overview": _overview, "step": _step, "row": _row, "diff": _diff}
    views |= {"runs": _runs, "status": _status, "steer": _steer}
    views[answer["answer"]](answer, full)
    for note in answer.get("notes", ()):
        terminal.note(note)


def facts(answer: Answer) -> dict[str, str]:
    """The headline figures of an overview."""
    found = {
        "steps": answer["steps"] and span(answer["steps"]),
        "skipped": answer.get("skipped") and f"{answer['skipped']:,}",
        "checkpoint": answer["saved_step"] is not None and f"step {answer['saved_step']:,}",
        "steps an epoch": answer["steps_in_epoch"] and f"{answer['steps_in_epoch']:,}",
        "sampler": answer["sampler"] and _sampler_in_words(answer["sampler"]),
        "batch": _batch_in_words(answer["batch"], read_description(answer["batching"])),
        "padding": percent(answer["padding"]),
        "seed": str(answer["seed"]),
    }
    return {name: value for name, value in found.items() if value}


def _sampler_in_words(sampler: Answer) -> str:
    """As the arguments of `Ported`, without those that have their default."""
    defaults = {"ranks": None, "ranks_per_node": 1, "loader_workers": 0}
    given = {name: sampler[name] for name, default in defaults.items() if sampler[name] != default}
    return ", ".join([sampler["name"], *(f"{name}={value}" for name, value in (given | sampler["arguments"]).items())])


def _batch_in_words(size: float, batching: Answer) -> str:
    units = {
        "Packed": f"rows of {batching.get('length')} tokens",
        "Tokens": "padded tokens",
        "Buckets": "rows at most, of one bucket",
    }
    parts = [f"{size:,} {units.get(batching['name'], 'rows')}"]
    parts += [f"in groups of {batching['group_size']:,}"] if "group_size" in batching else []
    return ", ".join(parts + ["distinct"] * batching.get("distinct", False))


def source_table(answer: Answer) -> tuple[list[str], list[list[str]]]:
    """The headings and the cells. A column that no source has a value for is left out."""
    columns: dict[str, tuple[str, Any]] = {
        "order": ("order", lambda order: order.partition("(")[0]),
        "length": (">rows", "{:,}".format),
        "weight": (">weight" if answer["kind"] == "checkpoint" else ">opening weight", percent),
        "share": (f">share of {answer['unit']}", percent),
        "drawn": (">rows drawn", "{:,}".format),
        "tokens": (">tokens", "{:,.0f}".format),
        "passes": (">passes", _passes),
    }
    sources = answer["sources"]
    kept = {
        key: column for key, column in columns.items() if any(each.get(key) is not None for each in sources.values())
    }
    rows = [
        [name, *("" if source.get(key) is None else write(source[key]) for key, (_, write) in kept.items())]
        for name, source in sources.items()
    ]
    return ["source", *(heading for heading, _ in kept.values())], rows


def change_table(changes: list[Answer]) -> tuple[list[str], list[list[str]]]:
    def author(change: Answer) -> str:
        return f"{change['by']}, attempt {change['attempt']}" if change["attempt"] else str(change["by"])

    return [">from step", "by", "change"], [[step_in_words(each), author(each), in_words(each)] for each in changes]


def attempt_table(attempts: list[Answer]) -> tuple[list[str], list[list[str]]]:
    def began(attempt: Answer) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(attempt["time"]))

    rows = [[str(each["number"]), f"{each['first_step']:,}", str(each["world_size"]), began(each)] for each in attempts]
    return [">attempt", ">from step", ">ranks", "began"], rows


def span(steps: list[int]) -> str:
    return f"{steps[0]:,} to {steps[1] - 1:,}" if steps[1] > steps[0] else "none"


def _passes(passes: float) -> str:
    return f"{passes:,.2f}" if passes >= 0.01 or not passes else f"{passes:.2g}"


def _overview(answer: Answer, full: bool) -> None:
    terminal.say(f"{answer['kind'].capitalize()} {answer['path']}", "bold")
    for name, value in facts(answer).items():
        terminal.say(f"  {name:<16}{value}")
    terminal.table(*source_table(answer), None if full else _ROWS)
    for key, table in (("changes", change_table), ("attempts", attempt_table)):
        if answer[key]:
            terminal.table(*table(answer[key]), None if full else _LIST)
    if "report" in answer:
        terminal.say("")
        terminal.say(f"Wrote {answer['report']}")


def _step(answer: Answer, full: bool) -> None:
    def content(row: Answer) -> str:
        if not isinstance(cells := row.get("content", {}), dict):  # A line of JSON may be any value.
            cells = {"": cells}
        room = math.inf if full else max(_CHARACTERS // max(len(cells), 1), _LEAST_CHARACTERS)
        if len(cells) == 1 and isinstance(text := next(iter(cells.values())), str):
            return text if len(text) <= room else f"{text[:_CHARACTERS]}..."
        return "  ".join(f"{name}=" * (len(cells) > 1) + _short(value, room) for name, value in cells.items())

    rows = answer["rows"]
    attempt = f", in attempt {answer['attempt']}" if answer["attempt"] else ""
    terminal.say(
        f"Step {answer['step']:,}, epoch {answer['epoch']:,}: "
        f"{len(rows):,} rows on {answer['world_size']} rank(s){attempt}",
        "bold",
    )
    if answer["skipped"]:
        terminal.say("This step is skipped: no rank gets these rows.", "yellow")
    if excluded := [f"{row['source']}:{row['row']}" for row in answer["excluded"]]:
        listed = excluded if full else excluded[:_LIST] + ["..."] * (len(excluded) > _LIST)
        terminal.say(f"It leaves out {len(excluded):,} excluded row(s): {' '.join(listed)}", "yellow")
    keys = [
        key
        for key in ("rank", "source", "row", "pack", "offset", "length", "content")
        if any(key in row for row in rows)
    ]
    cells = ([content(row) if key == "content" else row[key] for key in keys] for row in rows)
    terminal.table([key if key in ("source", "content") else f">{key}" for key in keys], cells, None if full else _ROWS)


def _short(value: Any, room: float) -> str:
    """A JSON value in about so many characters. What is cut says how long it was, and hides no field after it."""
    if isinstance(value, dict):
        share = max(room / max(len(value), 1), _LEAST_CHARACTERS)
        shown = list(value.items())[: None if room == math.inf else _LIST]
        parts = [f"{key!r}: {_short(item, share)}" for key, item in shown]
        return "{" + ", ".join(parts + [f"... {len(value):,} keys"] * (len(shown) < len(value))) + "}"
    if isinstance(value, list):
        parts = []
        for item in value:
            if room <= 0:
                return f"[{', '.join(parts)}, ... {len(value):,} items]"
            parts.append(_short(item, room))
            room -= len(parts[-1]) + 2
        return f"[{', '.join(parts)}]"
    if isinstance(value, str) and len(value) > (most := max(room, _LEAST_CHARACTERS)):
        return f"{value[: int(most)]!r}... {len(value):,} characters"
    return repr(value)


def _row(answer: Answer, full: bool) -> None:
    found = answer["found"]
    row = f"Row {answer['row']:,} of {answer['source']}"
    terminal.say(f"{row} is in {len(found):,} of the steps {span(answer['steps'])}{':' if found else ''}", "bold")
    if found:
        most = len(found) if full else 5 * _LIST
        terminal.say(" ".join(map(str, found[:most])) + " ..." * (len(found) > most))
    if answer["excluded_from"] is not None:
        terminal.say(f"It is excluded from step {answer['excluded_from']:,} on.", "yellow")


def _diff(answer: Answer, full: bool) -> None:
    if answer["other_content"]:
        terminal.say(f"The data differs in {answer['other_content']}: there the same row may hold other content.")
    if answer["step"] is None:
        terminal.say(f"No difference in the steps {span(answer['steps'])}", "bold")
        return
    terminal.say(f"The first difference is at step {answer['step']:,}", "bold")
    sides = [[" ".join(map(str, row.values())) for row in rows or ()] for rows in answer["rows"]]
    for letter, path, rows in zip("AB", answer["paths"], answer["rows"], strict=True):
        terminal.say(f"  {letter}  {path}: {'skipped' if rows is None else f'{len(rows):,} rows'}")
    pairs = enumerate(zip_longest(*sides, fillvalue=""))
    keys = ", ".join(next(filter(None, answer["rows"]), [()])[0])
    differing = ([location, *pair] for location, pair in pairs if pair[0] != pair[1])
    terminal.table([">place", f"A ({keys})", "B"], differing, None if full else _LIST // 2)


def _runs(answer: Answer, full: bool) -> None:
    def label(run: Answer) -> str:
        return f"{run['name'] or '?'}" + f" ({run['config_name']})" * (run["config_name"] not in (None, run["name"]))

    if not answer["runs"]:
        terminal.say("No run is live on this cluster.")
        return
    figures = {"step": ">step", "epoch": ">epoch", "world_size": ">workers", "attempt": ">attempt"}
    rows = (
        [label(run), run["state"], key, *("" if dataset.get(field) is None else dataset[field] for field in figures)]
        for run in answer["runs"]
        for key, dataset in (run["datasets"] or {"": {}}).items()
    )
    terminal.table(["run", "state", "dataset", *figures.values()], rows)
    if any(run["name"] is None for run in answer["runs"]):
        terminal.note("? is a run whose name is not known yet. DataConfig(name=...) gives it one from the start")


def _status(answer: Answer, full: bool) -> None:
    terminal.say(f"{answer['name']} ({answer['key']}): step {answer['step']:,}, epoch {answer['epoch']:,}", "bold")
    terminal.say(
        f"{answer['world_size']} rank(s) in attempt {answer['attempt']}, batch {answer['batch']:,}; "
        f"a change could hold from step {answer['leased']:,}"
    )
    sources = answer["sources"].items()
    rows = ([name, percent(each["share"]), each["drawn"], _passes(each["passes"])] for name, each in sources)
    terminal.table(["source", ">share", ">rows drawn", ">passes"], rows, _ROWS)
    ranks = sorted(answer["ranks"].items(), key=lambda item: -item[1]["seconds_waited"])
    waits = ([rank, each["step"], f"{each['seconds_waited']:,.1f} s"] for rank, each in ranks)
    terminal.table([">rank", ">step", ">waited for data"], waits, _LIST)
    if log := answer["log"][-_LIST:]:
        terminal.table(*change_table([_logged(entry) for entry in log]))


def _logged(entry: Answer) -> Answer:
    """The log's weights are integers, and count rows."""
    change = {**entry, **entry["values"]}
    if weights := change.get("weights"):
        change |= {"weights": {name: weight / sum(weights.values()) for name, weight in weights.items()}, "of": "rows"}
    return change


def _steer(answer: Answer, full: bool) -> None:
    terminal.say(f"{answer['name']}, from step {answer['at']}: {in_words(answer)}")
