"""A file is written whole or not at all, with the permissions that any other would have."""

import errno
import itertools
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest
from fakequant._io.files import atomic_path, load_tensors, save_tensors


def write(path, values=(1, 2)):
    save_tensors(path, "test", 1, {"x": np.asarray(values)}, {})


def write_pair(folder, text):
    with atomic_path(folder / "graph") as draft:
        assert draft.name == "graph"
        draft.write_text(text)
        draft.with_name("weights").write_text(text)


def contents(folder):
    return {each.name: each.read_text() for each in folder.iterdir()}


@pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_nothing_else(error, tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(error), atomic_path(path) as draft:
        draft.write_text("half")
        raise error
    assert contents(tmp_path) == {"file": "old"}


def test_a_write_that_the_system_cuts_short_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    write(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {path}"):
            write(path, np.zeros(2**18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert load_tensors(path, "test", 1)[0]["x"].tolist() == [1, 2]


def test_permissions_and_links_are_those_of_an_ordinary_write(tmp_path):
    ordinary, path, link = (tmp_path / name for name in ("ordinary", "é 1" + "x" * 250, "link"))
    ordinary.touch()
    write(path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    write(str(link), np.arange(4).reshape(2, 2).T)
    assert path.stat().st_mode & 0o777 == 0o640
    assert load_tensors(path, "test", 2)[0]["x"].tolist() == [[0, 2], [1, 3]]


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        write(tmp_path / "absent" / "file")
    for folder in tmp_path, f"{tmp_path}/absent/":
        with pytest.raises(ValueError, match="it is a folder"):
            write(folder)
    with pytest.raises(TypeError, match="path must be a string or a path, got int"):
        write(1)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_tensors(tmp_path / "absent", "test", 1)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="file is empty"):
        load_tensors(tmp_path / "file", "test", 1)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), KeyboardInterrupt()])
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("old", [{}, {"graph": "old"}, {"graph": "old", "weights": "old"}])
def test_files_change_together_wherever_a_failure_comes(error, after, old, tmp_path, monkeypatch):
    def failing(function):
        def call(*arguments):
            fails = next(calls) == moment
            if after or not fails:
                function(*arguments)
            # What a crash would leave here: no graph, or one with its own weights.
            now = {each.name: each.read_text() for each in tmp_path.glob("[gw]*")}
            assert "graph" not in now or now in (old, new)
            if fails:
                raise error

        return call

    new = {"graph": "new", "weights": "new"}
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    for name in "fsync", "rename", "replace":
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for moment in itertools.count():  # noqa: B007
        calls = itertools.count()
        try:
            write_pair(tmp_path, "new")
        except type(error):
            assert contents(tmp_path) == old
        else:
            break
    assert contents(tmp_path) == new
    assert moment > 2


def test_old_files_that_cannot_be_put_back_are_kept_and_named(tmp_path, monkeypatch):
    def break_down(*arguments):
        monkeypatch.setattr(os, "rename", break_down)
        raise OSError(errno.EIO, "broken")

    write_pair(tmp_path, "old")
    monkeypatch.setattr(os, "replace", break_down)
    with pytest.raises(OSError, match="graph could not be put back"):
        write_pair(tmp_path, "new")
    assert [each.read_text() for each in tmp_path.glob("*/old")] == ["old", "old"]


def test_each_file_goes_through_its_own_link_and_other_hard_links_keep_theirs(tmp_path):
    # On Linux this is another file system.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        (tmp_path / "graph").symlink_to("near")
        (tmp_path / "weights").symlink_to(Path(far, "far"))
        write_pair(tmp_path, "old")
        (tmp_path / "copy").hardlink_to(tmp_path / "near")
        Path(far, "far").chmod(0o604)
        write_pair(tmp_path, "new")
        assert contents(Path(far)) == {"far": "new"}
        assert Path(far, "far").stat().st_mode & 0o777 == 0o604
        assert contents(tmp_path) == {
            "graph": "new",
            "weights": "new",
            "near": "new",
            "copy": "old",
        }
        assert (tmp_path / "graph").is_symlink() and (tmp_path / "weights").is_symlink()


@pytest.mark.parametrize("name", ["graph", "weights"])
@pytest.mark.parametrize("blob", [None, "blobs/c0ffee", "3f/" + "5a" * 15])
def test_a_protected_or_cached_file_is_refused(name, blob, tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    write_pair(folder, "old")
    if blob:
        (tmp_path / blob).parent.mkdir()
        (folder / name).symlink_to((folder / name).rename(tmp_path / blob))
    else:
        (folder / name).chmod(0o444)
    with pytest.raises(PermissionError, match=f"{name}: it is {'a link' if blob else 'write-'}"):
        write_pair(folder, "new")
    assert contents(folder) == {"graph": "old", "weights": "old"}


def test_two_links_to_one_file_and_a_loop_are_refused(tmp_path):
    (tmp_path / "graph").write_text("old")
    (tmp_path / "weights").symlink_to("graph")
    with pytest.raises(ValueError, match="one file"):
        write_pair(tmp_path, "new")
    assert contents(tmp_path) == {"graph": "old", "weights": "old"}
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=r"cannot write .*loop"):
        write(tmp_path / "loop")


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(OSError) as caught, atomic_path(tmp_path / "page") as draft:
        raise OSError(errno.ENOSPC, "No space left", str(draft))
    assert str(caught.value) == f"cannot write {tmp_path / 'page'}: No space left"
    assert caught.value.errno == errno.ENOSPC
