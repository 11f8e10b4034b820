"""What `inspect` looks into: a plan, a checkpoint or a run's folder, all in one shape."""

import os
from dataclasses import dataclass, replace
from typing import Any

from pyarrow import fs

import raysample as rs
from raysample.cli.inspect.rebuilding import rebuild
from raysample.cli.inspect.records import Records, read_records
from raysample.cli.inspect.stored_sampler import StoredSampler, digest_fields
from raysample.cli.plan_file import read_plan
from raysample.cli.plan_sources import has_content
from raysample.cli.python_plan import FORM, is_python, run_plan
from raysample.files.listing import Report
from raysample.plan.plan import compiled_of
from raysample.plan.spec import PlanSpec
from raysample.plan.state import key_of
from raysample.run.history import Attempt, LoggedChange
from raysample.sources.adapt import open_sources
from raysample.storage.location import Location


@dataclass(frozen=True)
class Subject:
    location: Location
    spec: PlanSpec
    known_plan: rs.Plan | None
    """With the run's changes."""
    steps: int | None = None
    """How far the run got, or is meant to go."""
    records: Records | None = None
    obstacle: str = ""
    """Why the plan is not known, if so."""

    @property
    def kind(self) -> str:
        return "plan" if self.records is None else "checkpoint" if self.records.state else "run"

    @property
    def plan(self) -> rs.Plan:
        if self.known_plan is None:
            raise ValueError(self.obstacle)
        return self.known_plan

    @property
    def changes(self) -> list[LoggedChange]:
        logged = [LoggedChange(resolved, self.spec) for resolved in self.spec.schedule]
        if self.records:
            logged += self.records.changes
        return sorted(logged, key=lambda change: change.resolved.at)

    def attempt_at(self, step: int) -> Attempt | None:
        """The last that ran a step, which is the one whose work the model kept."""
        attempts = reversed(self.records.attempts if self.records else ())
        return next((attempt for attempt in attempts if (attempt.first_step or 0) <= step), None)

    def fingerprints(self) -> dict[str, str | None]:
        return self.records.fingerprints if self.records else _fingerprints(self.plan)


def open_subject(target: str, plan_file: str | None, key: str | None, report: Report) -> Subject:
    if is_python(target) and not os.path.isdir(target):
        plan = run_plan(target)
        return _checked(Subject(Location.of(target), compiled_of(plan).spec, plan))
    location = Location.of(target)
    kind = location.info().type
    if kind == fs.FileType.NotFound:
        raise ValueError(f"there is no plan file, checkpoint or run at {location}{location.suggestion()}")
    if kind == fs.FileType.File and key_of(location.name):
        location, key = location.parent, key_of(location.name)
    elif kind != fs.FileType.Directory:
        written = read_plan(target, report)
        return Subject(location, compiled_of(written.plan).spec, written.plan, written.steps)
    records = read_records(location, key)
    steps = records.leased if records.saved_step is None else records.saved_step
    if plan_file:
        plan = run_plan(plan_file) if is_python(plan_file) else read_plan(plan_file, report).plan
        _note_doubts(plan, records, report)
    else:
        try:
            plan = rebuild(records)
        except ValueError as error:
            obstacle = (
                f"the steps of {location} cannot be worked out from its records alone, because {error}: "
                f"give --plan {FORM}, where NAME is the run's plan or a function that returns it"
                + ", or a plan file if one can describe it"
                * (StoredSampler.of(records.spec) is None)
            )
            return Subject(location, records.spec, None, steps, records, obstacle)
    replayed = rs.replay(plan, location.path, records.key, filesystem=location.filesystem)
    return _checked(Subject(location, records.spec, replayed, steps, records))


def _checked(subject: Subject) -> Subject:
    """Without its plan, if no one process can compute that plan's steps."""
    stepper: Any = compiled_of(subject.plan).stepper
    if getattr(stepper, "iterables", None) and stepper.ranks > 1:
        obstacle = (
            f"the steps of {subject.location} cannot be worked out, because its iterable datasets shard themselves "
            f"on each of {stepper.ranks} ranks: only map-style datasets can be looked into"
        )
        return replace(subject, known_plan=None, obstacle=obstacle)
    return subject


def _note_doubts(plan: rs.Plan, records: Records, report: Report) -> None:
    """`replay` refuses a plan that is plainly another than the run's. These differences it lets pass."""
    for source, fingerprint in _fingerprints(plan).items():
        if fingerprint and records.fingerprints.get(source) not in (None, fingerprint):
            report(f"source {source!r} has other content or columns in the plan file than it had in the run")
    if digest_fields(compiled_of(plan).spec) != digest_fields(records.spec):
        report(
            "there is no telling whether the plan's sampler gives the rows that the run's gave: to have that checked, "
            f"build the plan with the run's class, data and arguments, and seed={records.spec.settings.seed}"
        )


def _fingerprints(plan: rs.Plan) -> dict[str, str | None]:
    return open_sources({name: source for name, source in compiled_of(plan).sources.items() if has_content(source)})[1]
