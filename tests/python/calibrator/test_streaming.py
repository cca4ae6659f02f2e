"""A Calibrator's result depends on the values alone; and what it refuses."""

import copy
import gzip
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fakequant as fq
import numpy as np
import pytest
from support import BFLOAT16, assert_same_bits, each_dtype, run_python, to_torch, varied

SETTINGS = [
    ("uint8:axis=1,symmetric=false", "abs_max"),
    ("uint8:axis=1,symmetric=false", "percentile"),
    ("float8_e4m3fn", "percentile"),
    ("int4:axis=1", "mse"),
    ("int8:axis=1", "kl"),
]
each_setting = pytest.mark.parametrize("setting", SETTINGS, ids=" ".join)


def fed(setting, *batches):
    calibrator = fq.Calibrator(*setting)
    for batch in batches:
        calibrator.update(batch)
    return calibrator


def assert_same_counts(actual, expected):
    """A pickle holds every count."""
    assert pickle.dumps(actual) == pickle.dumps(expected)


def growing_batches():
    return [varied((200, 5), key=power) * np.float32(10.0**power) for power in (-7, 0, 1, 4)]


@each_setting
def test_order_cuts_and_merges_do_not_matter(setting):
    batches = growing_batches()
    whole = fed(setting, np.concatenate(batches))
    assert_same_counts(fed(setting, *batches), whole)
    assert_same_counts(fed(setting, *batches[::-1]), whole)
    for first, second in ((batches[:2], batches[2:]), (batches[2:], batches[:2]), ([], batches)):
        merged, other = fed(setting, *first), fed(setting, *second)
        merged.merge(other)
        merged.merge(fed(setting))
        assert_same_counts(merged, whole)
        merged.merge(merged)
        assert_same_counts(merged, fed(setting, *batches, *batches))
        assert_same_counts(other, fed(setting, *second))


def test_merging_across_processes_instruction_sets_and_threads(tmp_path):
    """Enough values for threads to share few channels by rows or by runs, and to divide many."""
    shapes = [(300_000, 2), (3, 2, 100_001), (701, 601), (2, 61, 4001)]
    x = varied((700_000,))
    x[::1000], x[1::7] = np.nan, 0
    batches = [x[: np.prod(shape)].reshape(shape) for shape in shapes]
    cases = [(setting, batch) for setting in SETTINGS for batch in batches]
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    source = f"""
import pathlib, pickle, fakequant as fq
folder, calibrators = pathlib.Path({str(tmp_path)!r}), []
for setting, batch in pickle.loads((folder / "cases").read_bytes()):
    calibrators.append(fq.Calibrator(*setting))
    calibrators[-1].update(batch * 3)
(folder / "done").write_bytes(pickle.dumps(calibrators))
"""
    expected = [fed(setting, batch, batch * 3) for setting, batch in cases]
    for isa, threads in zip(fq.backend_info()["supported_isas"], ("3", "1", "7"), strict=False):
        run_python(source, FAKEQUANT_ISA=isa, FAKEQUANT_NUM_THREADS=threads)
        theirs = pickle.loads((tmp_path / "done").read_bytes())
        for calibrator, case, whole in zip(theirs, cases, expected, strict=True):
            calibrator.merge(fed(*case))
            assert_same_counts(calibrator, whole)


@each_setting
def test_a_copy_goes_on_by_itself(setting):
    first, *rest = growing_batches()
    original = fed(setting, first)
    buffers = []
    lent = pickle.dumps(original, 5, buffer_callback=lambda b: buffers.append(bytes(b.raw())))
    for twin in (copy.copy(original), copy.deepcopy(original), pickle.loads(lent, buffers=buffers)):
        twin.result()
        twin.update(np.concatenate(rest))
        assert_same_counts(twin, fed(setting, first, *rest))
    assert_same_counts(original, fed(setting, first))


@each_setting
def test_non_finite_values_and_empty_batches_are_left_out(setting):
    x = varied((300, 5))
    wild = np.resize(np.float32([np.nan, np.inf, -np.inf, -np.nan]), (900, 5))
    calibrator = fed(setting, x[:0], wild)
    with pytest.raises(ValueError, match="no finite value"):
        calibrator.result()
    calibrator.update(np.concatenate([wild, x]))
    actual, expected = calibrator.result(), fed(setting, x).result()
    assert_same_bits(np.stack([actual.low, actual.high]), np.stack([expected.low, expected.high]))


def test_dtypes_may_be_mixed():
    setting, x = ("int8:axis=1", "kl"), varied((300, 5), BFLOAT16)
    mixed = fed(setting, x[:100], x[100:200].astype("f8"), x[200:].astype("f4"))
    assert_same_counts(mixed, fed(setting, x.astype("f8")))
    assert mixed.result().scale.dtype == np.float64


@each_dtype
def test_every_kind_of_tensor_and_view(dtype):
    import paddle

    x = varied((6, 5, 40), dtype)
    in_paddle = paddle.to_tensor(x.view(np.uint16) if dtype == BFLOAT16 else x, stop_gradient=False)
    in_torch = to_torch(x).requires_grad_()
    views = [
        lambda t, turn: t,
        lambda t, turn: turn(t, (1, 2, 0)),
        lambda t, turn: t[1:, :, ::3],
        lambda t, turn: t[2:],
        lambda t, turn: t[:0],
    ]
    for view in views:
        dense = np.ascontiguousarray(view(x, np.transpose))
        expected = fed(("int4:axis=-2", "mse"), dense)
        exact = fq.abs_percentile(dense, 75, axis=-2)
        for tensor in (
            view(x, np.transpose),
            view(in_torch, lambda t, order: t.permute(order)),
            view(in_paddle, paddle.transpose),
        ):
            assert_same_counts(fed(("int4:axis=-2", "mse"), tensor), expected)
            actual = fq.abs_percentile(tensor, 75, axis=-2)
            assert type(actual) is type(tensor)
            assert_same_bits(actual if isinstance(actual, np.ndarray) else actual.numpy(), exact)


def test_unusual_arrays():
    setting, x = ("int8", "kl"), varied((40, 5))
    for odd in (x[::-1], x.astype(">f4"), np.broadcast_to(x[:1], x.shape), x[0, 0], x[0, 0, ...]):
        assert_same_counts(fed(setting, odd), fed(setting, np.array(odd, "f4", ndmin=1)))


def test_an_update_inside_a_compiled_function():
    import torch

    calibrator, x = fq.Calibrator("int8:axis=1", "kl"), varied((40, 5))

    @torch.compile(backend="eager")
    def step(x):
        calibrator.update(x * 2)
        return x + fq.abs_percentile(x, 100, axis=1)

    assert_same_bits(step(to_torch(x)).numpy(), x + abs(x).max(axis=0))
    assert_same_counts(calibrator, fed(("int8:axis=1", "kl"), x * 2))


def test_threads_may_share_a_calibrator():
    setting, batches = SETTINGS[3], [np.tile(each, (50, 1)) for each in growing_batches()] * 8
    calibrator = fed(setting)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calibrator.update, batches))
    assert_same_counts(calibrator, fed(setting, *batches))


def test_a_fork_during_another_threads_update():
    run_python("""
import os, signal, threading, numpy as np, fakequant as fq
fq.set_num_threads(2)
x = np.linspace(1, 2, 2**20, dtype="float32")
calibrator, done = fq.Calibrator("int8", "kl"), threading.Event()
calibrator.update(x)

def feed():
    while not done.is_set():
        calibrator.update(x)

thread = threading.Thread(target=feed)
thread.start()
statuses = []
for _ in range(4):
    if not os.fork():
        signal.alarm(20)
        calibrator.update(x)
        counts = calibrator.__getstate__()[2][0, 5:]
        os._exit(int(counts.sum() % x.size != 0 or calibrator.result().range < 1.9))
    statuses.append(os.wait()[1])
done.set()
thread.join()
assert statuses == [0] * 4, statuses
""")


def test_too_many_channels_are_refused_before_they_take_memory():
    x = np.ones((1, 2_000_000), np.float32)
    with pytest.raises(ValueError, match="2,000,000 channels, over the limit of 4 GiB"):
        fed(("int8:axis=1", "mse"), x)
    assert fed(("int8:axis=1", "abs_max"), x[:, :300_000]).result().range.min() == 1


def test_an_interrupted_update_counts_all_or_nothing():
    setting, x = SETTINGS[3], varied((200_000, 5))
    calibrator, finished = fed(setting), 0
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        while True:
            calibrator.update(x)
            finished += 1
    signal.signal(signal.SIGVTALRM, previous)
    whole = [pickle.dumps(fed(setting, *[x] * count)) for count in (finished, finished + 1)]
    assert pickle.dumps(calibrator) in whole


def test_a_stored_calibrator_still_opens():
    with gzip.open(Path(__file__).parents[1] / "fixtures/calibrators.pickle.gz") as file:
        stored = pickle.load(file)
    x = (np.arange(-200, 400).reshape(-1, 2) ** 3).astype(np.float32)
    for calibrator, setting in zip(stored, SETTINGS, strict=True):
        assert_same_counts(calibrator, fed(setting, x))


@pytest.mark.parametrize(
    ("arguments", "percentile", "error", "message"),
    [
        (("int8", "entropy"), None, ValueError, "method 'entropy'"),
        (("int8", 1), None, TypeError, "method must be a string"),
        (("mxfp4",), None, ValueError, "nothing to calibrate.*mxfp4"),
        (("int4:block=32", "mse"), None, ValueError, "nothing to calibrate"),
        (("int8:axis=out",), None, ValueError, "a named axis needs a layer"),
        (("nvfp4", "mse"), None, ValueError, "'mse' cannot choose a tensor scale"),
        (("nvfp4", "kl"), None, ValueError, "'kl' needs.*nvfp4"),
        (("float8_e4m3fn", "kl"), None, ValueError, "'kl' needs a symmetric integer"),
        (("int9", "kl"), None, ValueError, "up to 8 bits.*int9"),
        (("uint8:symmetric=false", "kl"), None, ValueError, "'kl' needs a symmetric"),
        (("int8", "mse"), 99, ValueError, "percentile is for method 'percentile', got.*'mse'"),
        (("int8", "percentile"), 0, ValueError, "above 0 and at most 100, got 0"),
        (("int8", "percentile"), 100.5, ValueError, "at most 100, got 100.5"),
        (("int8", "percentile"), np.nan, ValueError, "got nan"),
        (("int8", "percentile"), "99", TypeError, "percentile must be a real number"),
    ],
)
def test_settings_that_make_no_sense_are_refused(arguments, percentile, error, message):
    with pytest.raises(error, match=message):
        fq.Calibrator(*arguments, percentile=percentile)


def test_a_refused_call_changes_nothing():
    import torch

    setting, x = ("int8:axis=1", "percentile"), varied((30, 5))
    calibrator = fed(setting)
    with pytest.raises(ValueError, match="no data"):
        calibrator.result()
    calibrator.update(x)
    for wrong, error, message in [
        (x.T * 99, ValueError, "x must have the 5 channels along axis 1 .* got 30"),
        (x[0], ValueError, r"axis must be from -1 to 0 for x of shape \(5,\)"),
        (x.astype(int), TypeError, "x must be float16.*got int64"),
        (x.tolist(), TypeError, "x must be a NumPy array.*got list"),
        (torch.ones(2, 5, device="meta"), ValueError, "x must be on a CPU"),
        (torch.ones(2, 5).to_sparse(), TypeError, "x must be a strided tensor"),
    ]:
        with pytest.raises(error, match=message):
            calibrator.update(wrong)
    for other, error, message in [
        (fed(setting, x.T), ValueError, "other must have the 5 channels"),
        (fed(("int8:axis=1", "mse"), x), ValueError, "other must have the settings.*'mse'"),
        (fq.Calibrator(*setting, percentile=99), ValueError, "percentile=99.0"),
        (calibrator.result(), TypeError, "other must be a Calibrator"),
    ]:
        with pytest.raises(error, match=message):
            calibrator.merge(other)
    assert_same_counts(calibrator, fed(setting, x))
