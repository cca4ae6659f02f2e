"""C++ of a user's own, built against the installed package."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import fakequant as fq
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "paddle_op"
PACKAGE = Path(fq.get_include()).parent
*SNIPPETS, INFERENCE = re.findall(
    r"^```cpp\n(.*?)^```", (ROOT / "docs" / "cpp.md").read_text("utf-8"), re.M | re.S
)

# In a process of its own, since what is tested is that it survives.
USE_THE_OPERATOR = """
import sys
import paddle, pytest
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

load_op_meta_info_and_register_op(sys.argv[1])

def relu_quant(x, limit, scheme):
    return paddle._C_ops._run_custom_op("relu_quant", x, limit, scheme)[0]

x, seven = paddle.to_tensor([-1, 0.4, 2.5, 9], stop_gradient=False), paddle.to_tensor([7.0])
y = relu_quant(x, seven, "int4")
y.backward(paddle.to_tensor([1.0, 2, 3, 4]))
assert (y.tolist(), x.grad.tolist()) == ([0, 0, 2, 7], [0, 2, 3, 0])
assert relu_quant(x[::2].astype("float64"), seven.astype("float64"), "int4").tolist() == [0, 2]
assert relu_quant(paddle.zeros([0, 2]), seven, "int4").shape == [0, 2]
with pytest.raises(ValueError, match="int4x"):
    relu_quant(x, seven, "int4x")
with pytest.raises(ValueError, match="range must be finite"):
    relu_quant(x, -seven, "int4")
with pytest.raises(TypeError, match="range must be float32, got float64"):
    relu_quant(x, seven.astype("float64"), "int4")
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_operator_builds_passes_its_test_and_raises_in_python(tmp_path):
    options = [f"-Dfakequant_DIR={fq.get_cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    run("cmake", "-S", EXAMPLE, "-B", tmp_path, *options, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    run("cmake", "--build", tmp_path)
    assert "[  PASSED  ] 1 test" in run(tmp_path / "relu_quant_test")
    run(sys.executable, "-c", USE_THE_OPERATOR, tmp_path / "librelu_quant.so")


def test_the_example_is_under_100_lines():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.iterdir()) < 100


def build(source, folder, *options, compiler="c++"):
    (folder / "main.cc").write_text(source)
    run(compiler, "-std=c++17", folder / "main.cc", *options, "-o", folder / "main")
    return folder / "main"


@pytest.mark.parametrize("compiler", ["c++", os.environ.get("CLANG", "clang++")])
def test_either_compiler_alone_builds_the_manuals_examples(tmp_path, compiler):
    if not shutil.which(compiler) and "CLANG" not in os.environ:
        pytest.skip("install Clang, or name it in CLANG")
    major, minor, patch = map(int, re.findall(r"\d+", fq.__version__)[:3])
    check = f"static_assert(FAKEQUANT_VERSION == {major * 10000 + minor * 100 + patch});"
    eigen = Path(sysconfig.get_path("platlib")) / "cmeel.prefix" / "include" / "eigen3"
    options = [f"-I{fq.get_include()}", f"-I{eigen}", f"-L{PACKAGE}", f"-Wl,-rpath,{PACKAGE}"]
    source = "\n".join([*SNIPPETS, check])
    program = build(source, tmp_path, *options, "-lfakequant", compiler=compiler)
    assert run(program) == "6 0.5 -1 3 "
    assert f"[libfakequant.so.{major}.{minor}]" in run("readelf", "--dynamic", program)


def test_the_manuals_program_runs_a_saved_model_in_paddles_predictor(tmp_path):
    """The stored model's quantizer is int4, and has seen a largest magnitude of 7."""
    operators = PACKAGE / "paddle" / "libfakequant_paddle_ops.so"
    assert "[libpaddle.so]" not in run("readelf", "--dynamic", operators)
    # The wheel's predictor shares a file with Paddle's bindings, which need Python's library.
    paddle = Path(find_spec("paddle").origin).parent / "base"
    python = Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("LDLIBRARY"))
    options = [f"-L{paddle}", f"-Wl,-rpath,{paddle}:{python.parent}", "-Wl,--no-as-needed"]
    libraries = ["-lstdc++", "-lpaddle", python]
    program = build(INFERENCE, tmp_path, f"-I{ROOT / 'tests' / 'kit'}", *options, *libraries)
    model = Path(__file__).with_name("fixtures") / "paddle_training_model"
    assert run(program, operators, model) == "7 3 -1 "
