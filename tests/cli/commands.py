"""Runs the command in this process."""

import json
from pathlib import Path

from click.testing import CliRunner

from raysample.cli.main import main

SAMPLE = Path(__file__).parent / "plans" / "version-1.yaml"


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def ask(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def refusal(*arguments, code=1):
    return run(*arguments, code=code).stderr


def named_rows(plan, step):
    batch = plan.batch(step)
    return [(plan.names[source], row) for source, row in zip(batch.source.tolist(), batch.index.tolist(), strict=True)]


def shown_rows(answer):
    return [(row["source"], row["row"]) for row in answer["rows"]]
