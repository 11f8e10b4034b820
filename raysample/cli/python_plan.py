"""A plan that the user's own code builds, named as FILE.py:NAME. Only what is typed on the command line gets here."""

import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import raysample as rs
from raysample._checks import brief, suggestion

FORM = "FILE.py:NAME"
_SPELT = re.compile(r"(?P<file>.+\.py)(?::(?P<name>[^/:]*))?", re.DOTALL)


def is_python(spelt: str) -> bool:
    return bool(_SPELT.fullmatch(spelt))


def run_plan(spelt: str) -> rs.Plan:
    """Run the file as an import would, and take the plan that it calls NAME, or that the function NAME returns."""
    match = _SPELT.fullmatch(spelt)
    assert match
    file, name = Path(match["file"]).expanduser().absolute(), match["name"]
    if not name:
        raise ValueError(f"to run {match['file']} for its plan, give {FORM}, where NAME is a plan or returns one")
    if not file.is_file():
        raise ValueError(f"there is no file {match['file']} on this machine, and only a local file is run for its plan")
    with _as_script(file):
        found = runpy.run_path(str(file))
    if name not in found:
        raise ValueError(
            f"{file} has no {name!r}{suggestion(name, found)}: define it outside any function, and outside "
            '`if __name__ == "__main__":`'
        )
    with _as_script(file):
        plan = found[name]() if callable(found[name]) else found[name]
    if not isinstance(plan, rs.Plan):
        raise ValueError(f"{spelt} must be a Plan, or a function that returns one, and gave {brief(plan)}")
    return plan


@contextmanager
def _as_script(file: Path) -> Iterator[None]:
    """It gets no arguments, and what it prints stays out of the answer."""
    sys.path.insert(0, str(file.parent))  # It stays, since a sampler or a dataset may import a module later.
    arguments, sys.argv = sys.argv, [str(file)]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"line {lines[-1]} of {file}" if lines else file
        raise ValueError(f"{where} raised {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
