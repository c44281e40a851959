import os

import pytest

import ptxgen
from ptxgen.utils.files import write_file


def test_a_file_is_replaced_whole_and_keeps_its_mode(tmp_path):
    path = tmp_path / "new" / "a.ptx"
    write_file(path, "old")
    path.chmod(0o640)
    with path.open() as reader:
        write_file(path, b"new\n")
        assert reader.read() == "old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new\n", 0o640)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    with pytest.raises(ptxgen.UsageError, match=r"cannot write .*a: no space left"):
        write_file(tmp_path / "a", "new")
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_file(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "text"

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_file(tmp_path / "pipe", "text")
        assert reader.read() == "text"
