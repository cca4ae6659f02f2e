"""A file is written whole or not at all, with the permissions that any other would have."""

import resource

import numpy as np
import pytest
from fakequant._files import atomic_path, load_tensors, save_tensors


def write(path, values=(1, 2)):
    save_tensors(path, "test", 1, {"x": np.asarray(values)}, {})


@pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_nothing_else(error, tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(error), atomic_path(path) as draft:
        draft.write_text("half")
        raise error
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"file": "old"}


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
