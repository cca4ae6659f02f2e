import json
import os
import sys

import pytest
from fakequant._cli.main import main

# peft and bitsandbytes would ask the hub for configs and kernels.
os.environ["HF_HUB_OFFLINE"] = "1"


class Command:
    """The command line, run in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        self._capsys.readouterr()
        return main([str(each) for each in arguments]), *self._capsys.readouterr()

    def output(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, err) == (0, "")
        return out

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"), parse_constant=pytest.fail)

    def refusal(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, out) == (1, "")
        assert err.startswith("fakequant: ") and err.endswith("\n") and err[:-1].isprintable()
        return err


@pytest.fixture(autouse=True)
def forget_failed_traces():
    """Or a test of an error in a graph could make any later `to_static` crash."""
    if compat := sys.modules.get("fakequant.paddle._compat"):
        compat.forget_failed_traces()


@pytest.fixture(autouse=True)
def forget_compiled_graphs():
    """Or earlier tests would count towards torch.compile's limit of eight graphs a function."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
