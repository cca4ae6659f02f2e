"""Which Paddle the plugin is built for."""

import runpy
import sysconfig
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "ops" / "paddle" / "find_paddle.py"


@pytest.mark.parametrize("installed", ["paddlepaddle", "paddlepaddle-gpu"])
def test_an_isolated_build_stops_beside_a_gpu_paddle(installed, tmp_path, monkeypatch, capsys):
    record = tmp_path / f"{installed.replace('-', '_')}-3.3.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {installed}\nVersion: 3.3.1\n")
    # Under pip's isolation, the Paddle that Python finds is not in the environment's own folder.
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    main = runpy.run_path(str(SCRIPT))["main"]
    if installed == "paddlepaddle":
        main()
        assert capsys.readouterr().out.endswith(";cpu")
    else:
        with pytest.raises(SystemExit, match=r"paddlepaddle-gpu is installed.*no-build-isolation"):
            main()
