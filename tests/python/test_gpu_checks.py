"""The scripts that check a GPU, as far as they can be checked without one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "gpu"


def run(*command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_the_checks_of_pytorch_pass_on_the_cpu():
    done = run(sys.executable, FOLDER / "check_torch.py", DEVICE="cpu")
    assert done.returncode == 0, done.stderr


def test_an_unknown_stage_is_refused_before_the_build():
    done = run(FOLDER / "check.sh", "bench", "benchmark")
    assert done.returncode == 1
    assert "no stage 'benchmark'. Choose from: build functors" in done.stderr


def test_the_count_takes_the_longest_way_through_the_stores():
    spec = importlib.util.spec_from_file_location("instructions", FOLDER / "instructions.py")
    instructions = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(instructions)
    code = [
        "@P0 BRA 0x30",  # Over a division's slow call.
        "MOV R0, R1",
        "CALL.REL.NOINC 0x100",
        "@P1 BRA 0x70",  # To a longer way that stores nothing.
        "FADD R0, R0, R1",
        "STG.E.128 [R2], R4",
        "BRA 0xb0",
        *["FMUL R0, R0, R1"] * 4,
        "@P2 EXIT",
        "STG.E.U16 [R2], R4",  # The ends of an odd row.
        "@P3 BRA 0xc0",
        "EXIT",
    ]
    sass = "\n".join(f"/*{16 * at:04x}*/ {line} ;" for at, line in enumerate(code))
    assert instructions.longest_path(sass, r"STG\S*\.128", odd=False) == (1, 6)
    assert instructions.longest_path(sass, r"STG\S*\.128", odd=True) == (1, 9)
