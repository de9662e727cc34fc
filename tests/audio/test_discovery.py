import os

import pytest

from anger.audio.discovery import list_audio_files


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_names(directory):
    files, errors = list_audio_files(directory)
    return [path.relative_to(directory).as_posix() for path in files], errors


def test_list_audio_files_sorts_and_skips_hidden_and_other_files(tmp_path):
    expected = ["a.WAV", "b/c.sln16", "d.wav/e.vox", "f.g722", "g.wav49"]
    create_files(tmp_path, *expected, "._a.wav", ".trash/a.wav", "notes.txt")
    assert list_names(tmp_path) == (expected, [])


def test_list_audio_files_follows_links_and_lists_each_file_once(tmp_path):
    create_files(tmp_path, "calls/z/a.wav", "archive/b.wav")
    calls = tmp_path / "calls"
    (calls / "archive").symlink_to(tmp_path / "archive")
    (calls / "latest").symlink_to(calls / "z")
    (calls / "latest.wav").symlink_to(calls / "z/a.wav")
    (calls / "z/cycle").symlink_to(calls)
    assert list_names(calls) == (["archive/b.wav", "z/a.wav"], [])


def test_list_audio_files_reports_dangling_links(tmp_path):
    create_files(tmp_path, "a.wav")
    (tmp_path / "mount").symlink_to(tmp_path / "missing")
    (tmp_path / "self.wav").symlink_to(tmp_path / "self.wav")
    names, errors = list_names(tmp_path)
    assert names == ["a.wav"]
    assert [error.filename for error in errors] == [f"{tmp_path}/mount", f"{tmp_path}/self.wav"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can list any directory")
def test_list_audio_files_reports_unreadable_directories(tmp_path):
    create_files(tmp_path, "a.wav", "private/b.wav")
    (tmp_path / "private").chmod(0)
    names, [error] = list_names(tmp_path)
    (tmp_path / "private").chmod(0o700)
    assert names == ["a.wav"]
    assert isinstance(error, PermissionError)
    assert error.filename == str(tmp_path / "private")
