"""`raysample status` and `raysample steer`."""

import logging
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, NamedTuple

import ray

from raysample._checks import amount, brief
from raysample.cli import terminal
from raysample.train.handle import NoSuchRunError, RunHandle, connect, find_run, list_runs
from raysample.train.live_cluster import Caller, join


def status(name: str | None, *, key: str | None, address: str, timeout: float, command: str) -> dict[str, Any]:
    """`command` is what the user typed, for an error to offer as a job."""
    with _joined(address, command, timeout):
        if name is None:
            return {"answer": "runs", "runs": list_runs(timeout)}
        return {"answer": "status", "name": name, **_find(name, key, timeout).status()}


def steer(
    name: str,
    *,
    weights: Sequence[str],
    batch: float | None,
    skip: range | None,
    exclude: Sequence[str],
    release: bool,
    at: int | None,
    key: str | None,
    address: str,
    timeout: float,
    command: str,
) -> dict[str, Any]:
    parsed, rows = _weights(weights), _rows(exclude)
    change: dict[str, Any]
    with _joined(address, command, timeout), ExitStack() as stack:
        run = _find(name, key, timeout)
        stack.enter_context(_noting_an_interruption(name))
        if skip:
            step = run.skip(skip)
            change = {"skip": skip.stop - step}
        elif rows:
            step, change = run.exclude(rows, at=at), {"excluded": {}}
            for each in rows:
                change["excluded"].setdefault(each.source or "", []).append(each.row)
        elif release:
            step, change = run.release(at), {"weights": None, "batch": None}
        elif batch is not None:
            step, change = run.set_batch(batch, at), {"batch": int(batch) if batch.is_integer() else batch}
        else:
            step, total = run.set_weights(parsed, at), sum(parsed.values())
            change = {"weights": {source: weight / total for source, weight in parsed.items()}}
    return {"answer": "steer", "name": name, "at": step, **change}


def _weights(pairs: Sequence[str]) -> dict[str, float]:
    weights = {}
    for pair in pairs:
        source, _, number = pair.rpartition("=")
        try:
            if not source or source in weights:
                raise ValueError
            weights[source] = float(number)
        except ValueError:
            raise ValueError(f"--weight takes SOURCE=NUMBER, once for each source, not {brief(pair)}") from None
    return weights


class _Row(NamedTuple):
    source: str | None
    row: int


def _rows(spelt: Sequence[str]) -> list[_Row]:
    rows = []
    for text in spelt:
        source, _, numbers = text.rpartition(":")
        if not re.fullmatch(r" *[0-9]{1,18} *(, *[0-9]{1,18} *)*", numbers):
            raise ValueError(f"--exclude takes row numbers after a source's name, as in code:17,204, not {brief(text)}")
        rows += [_Row(source or None, int(number)) for number in numbers.split(",")]
    return rows


@contextmanager
def _joined(address: str, command: str, timeout: float) -> Iterator[None]:
    amount("--timeout", timeout)
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # Ray prints notices of its own.
        if not ray.is_initialized():
            join(address, Caller(command, "--address"), logging_level=logging.ERROR, log_to_driver=False)
            stack.callback(ray.shutdown)  # Left until the exit, it would answer Ctrl-C with a traceback.
        try:
            yield
        except ray.exceptions.RayError as error:
            raise RuntimeError(f"the Ray cluster failed to answer ({error}): check that it is still up") from error


def _find(name: str, key: str | None, timeout: float) -> RunHandle:
    try:
        return find_run(name, key, timeout)
    except NoSuchRunError as error:
        with terminal.progress(f"waiting up to {timeout:g} s, as {error}", None):
            return connect(name, key, timeout=timeout)


@contextmanager
def _noting_an_interruption(name: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.note(f"the change may have been made all the same: see `raysample status {shlex.quote(name)}`")
        raise
