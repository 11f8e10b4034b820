import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import SAMPLE, refusal, run

ROOT = Path(__file__).parents[2]


def loaded_by(*commands):
    code = (
        "import sys; from raysample.cli.main import main\n"
        f"for command in {commands!r}: main(command, standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr.split())


def test_help_loads_nothing_heavy_and_inspect_neither_torch_nor_ray():
    helps = [[*command.split(), "--help"] for command in ("", "train", "inspect", "status", "steer")]
    assert not loaded_by(*helps) & {"torch", "ray", "pyarrow", "rich", "jinja2", "yaml"}
    assert not loaded_by(["inspect", str(SAMPLE)]) & {"torch", "ray"}


def test_train_is_the_job_and_its_stored_help_is_the_jobs(monkeypatch):
    from raysample.cli import train_lm

    assert Path(train_lm.__file__).read_bytes() == (ROOT / "jobs" / "train_lm.py").read_bytes()
    monkeypatch.setenv("COLUMNS", "120")
    expected = train_lm.command_line("raysample train").format_help()
    assert run("train", "--help").stdout.split() == expected.split(), f"put this in train_help.txt:\n{expected}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inpect x", "did you mean 'inspect'"),
        ("inspect x --step 1 --row 2", "one at a time"),
        ("inspect x --steps 5:5", "expected a range"),
        ("steer x", "one change at a time"),
        ("steer x --skip 1000", "give both ends"),
        ("train --source a=nowhere", "there is no file or folder"),
        ("train --weight cod=1", "did you mean 'code'"),
        ("train --weight code=-1", "not negative"),
        ("train --column web=text", "--column is given for ['web']"),
        ("train --workers 3 2", "the least and the most"),
        ("train --name ../other", "--name"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, message):
    assert message in refusal(*arguments.split(), code=2)
