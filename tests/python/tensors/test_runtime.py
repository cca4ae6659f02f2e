"""The same bits on each instruction set, thread count and process; the GIL; imports; memory."""

import json
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fakequant as fq
import numpy as np
import pytest
import reference
from fingerprint import SCHEMES, fingerprint
from support import assert_same_bits, randomness, run_python, varied


@pytest.fixture
def restore_threads():
    before = fq.backend_info()["num_threads"]
    yield
    fq.set_num_threads(before)


@pytest.fixture(scope="module")
def reference_fingerprint():
    return fingerprint(reference)


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_each_instruction_set_equals_the_reference(isa, reference_fingerprint):
    if isa not in fq.backend_info()["supported_isas"]:
        pytest.skip(f"this processor has no {isa}")
    source = """
import json, fakequant as fq, fingerprint
print(json.dumps([fq.backend_info()["isa"], fingerprint.fingerprint(fq)]))
"""
    used, digests = json.loads(run_python(source, FAKEQUANT_ISA=isa))
    assert used == isa
    assert digests == reference_fingerprint


def test_an_unknown_instruction_set_is_reported():
    with pytest.raises(AssertionError, match=r"FAKEQUANT_ISA.*baseline"):
        run_python(
            "import numpy, fakequant; fakequant.cast(numpy.ones(4), 'int4')", FAKEQUANT_ISA="avx3"
        )


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_number_of_threads(scheme):
    x, options = varied((5, 301, 1027)), randomness(scheme)
    expected = reference.fake_quantize(x, scheme, **options)
    for threads in (1, 2, 7):
        fq.set_num_threads(threads)
        assert fq.backend_info()["num_threads"] == threads
        assert_same_bits(fq.fake_quantize(x, scheme, **options), expected, x, f"on {threads}")


@pytest.mark.usefixtures("restore_threads")
def test_stochastic_cast_on_any_number_of_threads():
    x, options = varied((1_500_007,)), {"rounding": "stochastic", "seed": 1, "offset": 3}
    expected = reference.cast(x, "float8_e5m2", **options)
    for threads in (1, 2, 7):
        fq.set_num_threads(threads)
        assert_same_bits(fq.cast(x, "float8_e5m2", **options), expected, x, f"on {threads}")


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("maker", ["numpy.asarray", "torch.tensor", "paddle.to_tensor"])
def test_callers_on_several_threads(maker):
    x = varied((5, 101, 1027))
    tensor = pkgutil.resolve_name(maker)(x)
    expected = [fq.fake_quantize(x, scheme, **randomness(scheme)) for scheme in SCHEMES]

    def work(index):
        scheme = SCHEMES[index % len(SCHEMES)]
        fq.set_num_threads(1 + index % 3)
        return fq.fake_quantize(tensor, scheme, **randomness(scheme))

    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(work, range(40))):
            assert_same_bits(result, expected[index % len(SCHEMES)])


def test_a_forked_child_gets_working_threads():
    source = """
import os, signal, numpy as np, fakequant as fq, support
fq.set_num_threads(4)
x = support.varied((2048, 1024))
before = fq.fake_quantize(x, "nvfp4")
same = lambda: np.array_equal(fq.fake_quantize(x, "nvfp4"), before)
if os.fork() == 0:
    signal.alarm(60)  # A child that waits for its parent's threads must not outlive the test.
    first = same()
    fq.set_num_threads(2)
    os._exit(0 if first and same() else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]), same())
"""
    assert run_python(source) == "0 True"


def test_torchs_data_loader_forks_after_the_threads_started():
    source = """
import torch, fakequant as fq, support
fq.set_num_threads(4)
x = torch.tensor(support.varied((2048, 1024)))
before = fq.fake_quantize(x, "nvfp4")
same = lambda _: torch.equal(fq.fake_quantize(x, "nvfp4"), before)
loader = torch.utils.data.DataLoader(
    range(4), collate_fn=same, num_workers=2, timeout=60, multiprocessing_context="fork"
)
print(sum(loader), same(None))
"""
    assert run_python(source) == "4 True"


@pytest.mark.parametrize("function", [fq.cast, fq.fake_quantize])
def test_the_gil_is_released(function):
    """Another thread sees the output half written, which it cannot while the call holds the GIL."""
    x, out = np.ones(2**23, np.float32), np.zeros(2**23, np.float32)
    samples = memoryview(out)[:: 2**19]
    caught, finished = threading.Event(), threading.Event()
    calling = [False]

    def watch():
        while not finished.wait(1e-4):
            if calling[0] and len(set(samples.tolist())) > 1:
                caught.set()

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    # Python now changes threads only where one of them lets go.
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(200):
            out[...] = 0
            calling[0] = True
            function(x, "int8", out=out)
            calling[0] = False
            if caught.is_set():
                break
    finally:
        finished.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert caught.is_set()


def test_contiguous_input_needs_only_scales_and_a_fixed_scratch():
    source = """
import json, re, numpy as np, fakequant as fq
from fingerprint import SCHEMES

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def run(x, out):
    for scheme in SCHEMES:
        fq.fake_quantize(x, scheme, out=out)
        yield scheme
    fq.cast(x, "int4", rounding="stochastic", out=x)
    yield "cast in place"

fq.set_num_threads(2)
x, out = np.full((2, 32, 1024, 1024), 0.3, np.float32)
list(run(x[:1], out[:1]))
before = peak()
print(json.dumps({name: (peak() - before) / x.nbytes for name in run(x, out)}))
"""
    growth = json.loads(run_python(source))
    assert len(growth) == len(SCHEMES) + 1
    # NVFP4 has the most scales: two floats for every 16 values.
    assert max(growth.values()) < 1 / 8 + 1 / 64, growth
    assert growth[SCHEMES[0]] < 1 / 64, growth
