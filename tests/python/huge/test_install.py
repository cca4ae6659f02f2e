"""Installs as a user would, into clean environments outside the checkout: `make test-install`."""

import contextlib
import os
import re
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from scikit_build_core.build import build_sdist

pytestmark = pytest.mark.huge

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="module")
def run(folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The same relative paths in each build let ccache, if it is in use, serve the second.
    environment.update(
        TMPDIR=str(folder), CCACHE_BASEDIR=str(folder), SKBUILD_BUILD_DIR="build/dev"
    )

    def output(*command, status=0):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return output


@pytest.fixture(scope="module")
def sdist(folder):
    with contextlib.chdir(ROOT):
        return folder / build_sdist(str(folder))


@pytest.fixture(scope="module")
def python(folder):
    """That of an environment which has only pip, until tests install into it."""
    return new_python(folder / "for_wheel")


@pytest.fixture(scope="module")
def wheel(run, python, sdist, folder):
    run(python, "-m", "pip", "wheel", "--no-deps", sdist)
    (built,) = folder.glob("*.whl")
    install(run, python, built)
    return built


def new_python(folder):
    venv.create(folder, with_pip=True)
    return folder / "bin" / "python"


def install(run, python, requirement):
    run(python, "-m", "pip", "install", "--no-compile", requirement)


def check_demo(run, python):
    output = run(python, ROOT / "examples" / "digits.py", "--epochs", "1", "--seeds", "1")
    assert "In Paddle Inference" in output


def test_the_sdist_holds_what_git_tracks_and_no_more(run, sdist):
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert held == {*run("git", "-C", ROOT, "ls-files").splitlines(), "PKG-INFO"}


def test_the_wheels_libraries_search_only_beside_themselves(run, wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("fakequant") for name in archive.namelist())
        # libfakequant.so is a linker script.
        names = [n for n in archive.namelist() if re.search(r"(?<!libfakequant)\.so|\.so\.", n)]
        libraries = [archive.extract(name, folder / "unpacked") for name in names]
    paths = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "--dynamic", *libraries))
    assert sorted(paths) == ["$ORIGIN", "$ORIGIN/..", "$ORIGIN/.."]


@pytest.mark.usefixtures("wheel")
def test_numpy_and_the_command_need_no_framework(run, python):
    source = """
import importlib.util, numpy as np, fakequant as fq
assert not any(map(importlib.util.find_spec, ["paddle", "torch"]))
print(fq.fake_quantize(np.array([0.3, -1.3, 2.5, 7.0]), "int4").tolist())
"""
    assert run(python, "-c", source).strip() == "[0.0, -1.0, 2.0, 7.0]"
    assert "float8_e4m3fn" in run(python.with_name("fakequant"), "formats")


@pytest.mark.usefixtures("wheel")
def test_a_cmake_project_builds_against_the_wheel(run, python, folder):
    package = run(python, "-c", "import fakequant; print(fakequant.get_cmake_dir())").strip()
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", "example", f"-Dfakequant_DIR={package}")
    run("cmake", "--build", "example")
    assert "dB" in run(folder / "example" / "compare_schemes", "int8")


@pytest.mark.usefixtures("wheel")
def test_a_users_mypy_sees_the_types(run, python):
    source = "import fakequant as fq, fakequant._core as core\n"
    source += "a: str = fq.finfo('int8').bits\nb: str = core.get_num_threads()"
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python]
    assert re.findall(r"\[[\w-]+\]", run(*mypy, "-c", source, status=1)) == ["[assignment]"] * 2


def test_the_demo_from_the_wheel(run, python, wheel):
    install(run, python, f"{wheel}[demo]")
    check_demo(run, python)


def test_the_demo_from_git(run, folder):
    """Of the last commit, not of the working tree."""
    python = new_python(folder / "for_git")
    install(run, python, f"git+{ROOT.as_uri()}")
    # Adds the extra to what is installed. Older pips refuse "name[extra] @" before a local URL.
    install(run, python, "fakequant[demo]")
    check_demo(run, python)
