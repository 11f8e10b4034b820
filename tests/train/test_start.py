import os
from pathlib import Path

from raysample import _ray_internals
from raysample.train.start import _home_with_cluster_config


def test_rays_home_has_the_users_files_and_only_the_token_goes_back(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".settings").write_text("mine")
    with _home_with_cluster_config():
        twin = Path.home()
        assert (twin / ".settings").read_text() == "mine"
        assert (twin / _ray_internals.CLUSTER_CONFIG).is_file()
        (twin / ".ray").mkdir()
        (twin / ".ray" / "auth_token").write_text("made by Ray")
    assert os.environ["HOME"] == str(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".ray", ".settings", "auth_token"]
    with _home_with_cluster_config():
        assert (Path.home() / ".ray" / "auth_token").read_text() == "made by Ray"
