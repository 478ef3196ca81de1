import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_llm import InvalidInputError
from ascend_llm.util.files import check_writable, whole_folder, write_whole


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


def kill_while_writing(folder):
    program = """
import os, pathlib, sys
from ascend_llm.util.files import whole_folder
with whole_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft / "shard").write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, folder]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("name", ["out", "[w8a8] *", "天" * 85])
def test_the_next_run_removes_the_draft_of_a_killed_one_and_nothing_else(tmp_path, name):
    kill_while_writing(tmp_path / "other")
    (tmp_path / ".out.mine.partial").mkdir()
    others = set(tmp_path.iterdir())
    kill_while_writing(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 3
    with whole_folder(tmp_path / name):
        pass
    assert set(tmp_path.iterdir()) == others | {tmp_path / name}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_living_runs_draft_is_left_alone(tmp_path, monkeypatch, has_locks):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    with whole_folder(tmp_path / "out") as draft:
        (draft / "shard").write_text("whole")
        with pytest.raises(KeyboardInterrupt), whole_folder(tmp_path / "out"):
            raise KeyboardInterrupt
    assert (tmp_path / "out/shard").read_text() == "whole"
