"""A program that was written against a release keeps working: names, arguments and flags are only ever added."""

import json
from pathlib import Path

import pytest

from tests.compat import surface

SAMPLES = sorted(Path(__file__).with_name("samples").glob("surface-*.json"))


def of_each_release(part):
    return [
        pytest.param(name, released, id=f"{sample.stem}-{name}")
        for sample in SAMPLES
        for name, released in json.loads(sample.read_text())[part].items()
    ]


@pytest.fixture(scope="module")
def signatures():
    return surface.signatures()


@pytest.fixture(scope="module")
def flags():
    return surface.flags()


def is_positional(parameter):
    return parameter[1].startswith("POSITIONAL")


@pytest.mark.parametrize(("name", "released"), of_each_release("signatures"))
def test_a_released_name_takes_the_arguments_that_it_took(name, released, signatures):
    current = signatures[name]
    if released is None:
        assert current is None
        return
    positional = list(filter(is_positional, released))
    assert current[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in current] == []
    added = [parameter for parameter in current if parameter not in released]
    assert [name for name, kind, *default in added if not default and not kind.startswith("VAR")] == []


@pytest.mark.parametrize(("command", "released"), of_each_release("flags"))
def test_a_released_command_takes_the_flags_that_it_took(command, released, flags):
    assert {flag: flags[command].get(flag) for flag in released} == released
