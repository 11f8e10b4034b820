"""Imports go one way, and the heavy ones wait until they are needed."""

import ast
import re
import subprocess
import sys
from collections import Counter

import pytest

import raysample as rs
from tests.helpers import ROOT

LAYERS = ["storage", "sources", "formats", "files", "order", "batching", "plan", "loading", "protocols"]
LAYERS += ["samplers", "ported", "run", "data", "train", "hf", "cli"]
NUMPY_ONLY = {"order", "batching", "plan"}
NO_RAY = {"storage", "formats", "files", "run", "loading", "samplers", "ported", *NUMPY_ONLY}
MODULES = sorted(path.relative_to(ROOT / "raysample") for path in (ROOT / "raysample").glob("[!_]*/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse((ROOT / "raysample" / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    forbidden = {f"raysample.{later}" for later in LAYERS[LAYERS.index(layer) + 1 :]}
    forbidden |= {"ray"} if layer in NO_RAY else set()
    forbidden |= {"torch", "pyarrow"} if layer in NUMPY_ONLY else set()
    found = [
        (str(path), name)
        for path in MODULES
        if path.parts[0] == layer
        for name in imports(path)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in forbidden)
    ]
    assert found == []


def test_every_package_is_a_layer():
    assert {path.parts[0] for path in MODULES} == set(LAYERS)


def test_no_layer_imports_the_private_parts_of_ray():
    private = re.compile(r"ray\b.*\._")
    assert [(path, name) for path in MODULES for name in imports(path) if private.match(name)] == []


def test_a_plan_needs_neither_torch_nor_ray():
    program = """
import sys
import raysample as rs
plan = rs.Plan(rs.Mix({"a": range(9), "b": rs.Weighted([1, 2], [1, 3]), "c": rs.BlockShuffle(range(99))}), 4)
plan.batch(3), list(plan.sampler(0, 2))
print(sorted({"torch", "ray", "pyarrow"} & set(sys.modules)))
rs.Loader
print("ray" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["[]", "False"]


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    for name in rs.__all__:
        assert getattr(rs, name).__doc__
        assert f"`rs.{name}" in manual


def test_no_two_files_share_a_name():
    names = Counter(path.name for path in MODULES if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_plan_package_reaches_into_a_plan():
    outside = [path for path in MODULES if path.parts[0] != "plan"]
    assert [path for path in outside if "._compiled" in (ROOT / "raysample" / path).read_text()] == []
