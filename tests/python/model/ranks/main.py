"""One of two ranks: main.py FRAMEWORK RANK FOLDER [TEXT] runs the checks whose names hold TEXT."""

import importlib
import sys

from harness import FRAMEWORK, dist

for module in "replicas", "fsdp" if FRAMEWORK == "torch" else "fleet":
    for name, check in vars(importlib.import_module(module)).items():
        if name.startswith("check_") and "".join(sys.argv[4:]) in name:
            check()
dist.barrier()
