"""What the tests of the cluster recipes share."""

import re
import shlex

import pytest
import ray
import yaml

from tests.helpers import ROOT

(RAY_VERSION,) = re.findall(r"^ray==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
PYTHON_AND_RAY = f"rayproject/ray:{RAY_VERSION}-py311"

with_the_pinned_ray = pytest.mark.skipif(ray.__version__ != RAY_VERSION, reason=f"the recipe is for Ray {RAY_VERSION}")


def documents(path):
    return list(yaml.safe_load_all((ROOT / path).read_text()))


def commands(page, *start):
    """The words of each shell command in a page of the manual that starts with these."""
    script = "".join(re.findall(r"^ *```bash\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [words for words in lines if tuple(words[: len(start)]) == start]


def job_arguments(words):
    """As jobs/train_lm.py parses them."""
    from raysample.cli import train_lm

    return train_lm.command_line().parse_args(words)
