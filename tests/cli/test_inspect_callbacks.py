"""Checkpoints as Ray's callbacks write them. That for Hugging Face copies the Trainer's into a folder of Ray's."""

import shutil

import pytest

import raysample as rs
from tests.cli.commands import ask, named_rows, refusal, shown_rows
from tests.cli.test_inspect_ported import STEPS, run_of

PLAN = rs.Plan(rs.Mix({"a": range(13), "b": range(50)}), 8)


@pytest.fixture
def truth(tmp_path):
    truth = run_of(tmp_path, PLAN)
    shutil.move(tmp_path / "checkpoint_0040", tmp_path / "checkpoint_2026-01-01" / "checkpoint")
    return truth


@pytest.mark.parametrize("name", ["", "checkpoint_2026-01-01", "checkpoint_2026-01-01/checkpoint"])
def test_each_folder_leads_to_the_state_and_the_journal(tmp_path, truth, name):
    answer = ask("inspect", tmp_path / name)
    assert (answer["saved_step"], answer["steps"], len(answer["attempts"])) == (STEPS, [0, STEPS], 1)
    replayed = rs.replay(PLAN, tmp_path / name)
    assert named_rows(replayed, 11) == named_rows(truth, 11)


def test_one_of_lightnings_points_to_the_runs_folder(tmp_path, truth):
    folder = tmp_path / "checkpoint_2026-01-01"
    shutil.rmtree(folder / "checkpoint")
    (folder / "checkpoint.ckpt").touch()
    assert "give the run's folder" in refusal("inspect", folder)
    with pytest.raises(ValueError, match="give the run's folder"):
        rs.replay(PLAN, folder)
    answer = ask("inspect", tmp_path, "--step", 11)
    assert shown_rows(answer) == named_rows(truth, 11)
    assert "no checkpoint has a raysample-train.json" in answer["notes"][0]
