import os
from pathlib import Path

import pytest

from ascend_llm import InvalidInputError
from ascend_llm.files import check_writable, write_whole


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, os.strerror(28))

    write_whole(report := tmp_path / "report.json", "old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(InvalidInputError, match="No space left"):
        write_whole(report, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_whole(tmp_path / "link", "天")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == "天".encode()


@pytest.mark.parametrize(("name", "message"), [(".", "is a folder"), ("absent/report", "no folder")])
def test_a_bad_place_is_refused_up_front(tmp_path, name, message):
    with pytest.raises(InvalidInputError, match=message):
        check_writable(tmp_path / name)
