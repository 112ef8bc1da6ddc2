from tensorret.store.cache import cache_folder
from tensorret.store.scratch import scratch_folder


def test_a_killed_runs_folder_is_removed_and_a_running_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (left := cache_folder() / "scratch" / "killed" / "files").mkdir(parents=True)
    with scratch_folder() as first:
        first.mkdir()
        with scratch_folder() as second:
            assert second != first and first.exists() and not left.exists()
    assert not any(path.is_dir() for path in (cache_folder() / "scratch").iterdir())


def test_a_cache_that_cannot_be_written_to_gives_no_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with scratch_folder() as folder:
        assert folder is None
