"""Data parallelism, FSDP2 and Fleet's sharding. Each framework's checks share two processes."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_two_ranks_pass_their_checks(framework, tmp_path):
    endpoints = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    script = Path(__file__).parent / "ranks" / "main.py"
    processes = [
        subprocess.Popen(
            [sys.executable, script, framework, str(rank), tmp_path],
            env={
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "GLOO_SOCKET_IFNAME": "lo",
                "PADDLE_DISTRI_BACKEND": "gloo",
                "PADDLE_TRAINER_ID": str(rank),
                "PADDLE_TRAINERS_NUM": "2",
                "PADDLE_CURRENT_ENDPOINT": endpoint,
                "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            },
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    with ThreadPoolExecutor() as pool:
        try:
            # The other rank would wait for one that has failed.
            for done in as_completed([pool.submit(each.wait) for each in processes], 900):
                assert done.result() == 0
        finally:
            for process in processes:
                process.kill()
