import errno
import shutil
import sys

import pytest
import torch

from fastformer.models import folders

NAMES = ("a", "b", "c")


def write(folder, text):
    with folders.atomic_write(folder) as staging:
        for name in NAMES:
            (staging / name).write_text(text)


def read(folder):
    paths = [folders.locate(folder, name) for name in NAMES]
    return {path.read_text() if path.exists() else None for path in paths}


@pytest.mark.parametrize("before", [None, "old"])
def test_a_kill_at_any_line_leaves_the_old_files_or_the_new(tmp_path, before):
    """A copy of the disk, taken before each line runs, is what a kill there would leave."""
    disk, copies = tmp_path / "disk", []
    disk.mkdir()
    if before:
        write(disk / "model", before)

    def copy_the_disk(frame, event, _):
        if frame.f_code.co_filename not in (folders.__file__, __file__):
            return None
        copies.append(shutil.copytree(disk, tmp_path / str(len(copies))) / "model")
        return copy_the_disk

    usual = sys.gettrace()
    sys.settrace(copy_the_disk)
    try:
        write(disk / "model", "new")
    finally:
        sys.settrace(usual)
    assert {frozenset(read(copy)) for copy in copies} == {frozenset([before]), frozenset(["new"])}
    for copy in copies:
        write(copy, "later")
        assert read(copy) == {"later"}
        assert {path.name for path in copy.parent.rglob("*")} == {"model", *NAMES}


def test_a_failed_write_changes_nothing(tmp_path):
    write(tmp_path, "old")
    (tmp_path / "notes").write_text("mine")

    def fill_the_disk():
        with folders.atomic_write(tmp_path) as staging:
            (staging / "a").write_text("new")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert read(tmp_path) == {"old"}
    assert {path.name for path in tmp_path.iterdir()} == {"notes", *NAMES}


def test_weights_are_as_readable_as_the_configuration(tmp_path):
    folders.write_model(tmp_path, {}, {"x": torch.ones(2, 3).T})
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_missing_library_names_the_extra():
    with pytest.raises(ImportError, match=r"no_such_library .* 'fastformer\[train\]'"):
        folders.require("no_such_library")
