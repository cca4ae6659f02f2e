"""Running out of memory raises, leaves outputs and state whole, and harms no later call."""

import pytest
from support import run_python


@pytest.mark.parametrize("part", ["numpy", "threads", "torch", "paddle"])
def test_in_a_process_with_a_limit(part):
    # With this, malloc maps each large block afresh, and so cannot hide the limit with a freed one.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    run_python(f"import out_of_memory; out_of_memory.check({part!r})", **environment)
