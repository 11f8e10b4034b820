import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_every_reader_delivers_each_row_once():
    command = [sys.executable, ROOT / "jobs/bench/run.py", "transfer", "--rounds", "1"]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    assert [table.count(f"| {reader}") for reader in ("bare", "raysample", "torch")] == [1, 2, 2]
