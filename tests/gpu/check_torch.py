"""Check fakequant on PyTorch's CUDA tensors, against its own results on the CPU.

It needs a GPU, so tests/gpu/check.sh runs it. pytest runs what it can of it with DEVICE=cpu.
"""

import copy
import os
import unittest
from collections.abc import Callable

import fakequant as fq
import fakequant.torch as fqt
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

DEVICE = os.environ.get("DEVICE", "cuda")
needs_gpu = unittest.skipIf(DEVICE == "cpu", "it needs a GPU")

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SCHEMES = (
    "int8",
    "int8:axis=0",
    "uint8:axis=1,symmetric=false",
    "int4:block=128,rounding=stochastic",
    "float8_e4m3fn:block=128x128",
    "mxfp4",
    "nvfp4",
)


def sample(seed: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return a matrix on the CPU that is too large for one block."""
    return torch.randn(1000, 1024, generator=torch.Generator().manual_seed(seed)).to(dtype)


def quantize(x: torch.Tensor, scheme: str) -> torch.Tensor:
    """Quantize with a fixed seed."""
    return fq.fake_quantize(x, scheme, seed=7 if "stochastic" in scheme else None)


def both_passes(function: Callable, x: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    """Return the result and each argument's gradient. No sum is left to PyTorch."""
    leaves = [each.clone().requires_grad_() for each in (x, *others)]
    y = function(*leaves)
    y.backward(sample(9, x.dtype).to(x.device))
    return [y.detach(), *(each.grad for each in leaves)]


def captured(call: Callable) -> tuple[torch.cuda.CUDAGraph, object]:
    """The capture fails if a call waits for the device."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def kernels(call: Callable) -> list[str]:
    """Return the names of all that a call has the device do."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_device = torch.autograd.DeviceType.CUDA
    return [event.name for event in profile.events() if event.device_type == on_device]


class Case(unittest.TestCase):
    """Each result has the bits of the CPU's."""

    def assert_bits(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Compare bytes, so that the sign of zero counts."""
        self.assertEqual(actual.device.type, DEVICE)
        pair = (t.detach().cpu().reshape(-1).view(torch.uint8) for t in (actual, expected))
        self.assertTrue(torch.equal(*pair))

    def assert_passes(self, ours: Callable, on_cpu: Callable, *arguments: torch.Tensor) -> None:
        """Compare both passes."""
        actual = both_passes(ours, *(each.to(DEVICE) for each in arguments))
        for pair in zip(actual, both_passes(on_cpu, *arguments), strict=True):
            self.assert_bits(*pair)


class Tensors(Case):
    """The functions."""

    def test_gradients(self) -> None:
        """Copied, clipped and learned, after a ReLU."""
        cases = (
            (lambda x: fq.fake_quantize(x, "mxfp4"), ()),
            (lambda x: fq.fake_quantize(x, "int4", scale=0.1), ()),
            (lambda x: fq.fake_quantize(x.t(), "int4:axis=0", range=np.ones(1024)).t(), ()),
            (lambda x: fq.quantize_gradient(x, "float8_e5m2:rounding=stochastic", seed=3), ()),
            (lambda x, s: fq.fake_quantize(x, "int4:axis=1", scale=s), [torch.full([1024], 0.1)]),
        )
        for dtype in (torch.bfloat16, torch.float32):
            for index, (function, others) in enumerate(cases):
                with self.subTest(dtype=dtype, case=index):
                    self.assert_passes(function, function, sample(6, dtype).relu(), *others)

    def test_codes(self) -> None:
        """There and back."""
        x = sample(7, torch.bfloat16)
        for scheme in (each for each in SCHEMES if "stochastic" not in each):
            actual, expected = fq.quantize(x.to(DEVICE), scheme), fq.quantize(x, scheme)
            self.assert_bits(actual.codes, expected.codes)
            self.assert_bits(actual.scale, expected.scale)
            self.assert_bits(fq.dequantize(actual), quantize(x, scheme))

    def test_bad_scales_on_the_host_are_refused(self) -> None:
        """A GPU would make NaN of them."""
        for scale in (0, -1.0, np.float32("nan"), torch.tensor(0.0)):
            with self.assertRaisesRegex(ValueError, "scale must be finite and positive"):
                fq.fake_quantize(sample(0).to(DEVICE), "int8", scale=scale)

    @needs_gpu
    def test_scales_on_the_host_can_be_captured(self) -> None:
        """They are copied by the first call alone."""
        x, steps = sample(8).cuda(), np.full(1000, 0.1)
        for scale in (0.1, steps, torch.tensor(steps)):
            expected = fq.fake_quantize(x, "int8:axis=0", scale=scale)
            graph, out = captured(lambda s=scale: fq.fake_quantize(x, "int8:axis=0", scale=s))
            graph.replay()
            self.assert_bits(out, expected)

    def test_dtypes_and_views(self) -> None:
        """Whole, unaligned and transposed."""
        views = (lambda x: x, lambda x: x.flatten()[1:-999].view(1000, -1), lambda x: x.t())
        for dtype in DTYPES:
            x = sample(0, dtype)
            for scheme in SCHEMES:
                for index, view in enumerate(views):
                    with self.subTest(dtype=dtype, scheme=scheme, view=index):
                        actual = quantize(view(x.to(DEVICE)), scheme)
                        self.assert_bits(actual, quantize(view(x), scheme))

    @needs_gpu
    def test_side_stream(self) -> None:
        """The input arrives late, so a kernel on any other stream would read zeros."""
        x = sample(1)
        source = x.cuda()
        for scheme in SCHEMES:
            late = torch.zeros_like(source)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(50_000_000)
                out = quantize(late.copy_(source), scheme)
            torch.cuda.synchronize()
            self.assert_bits(out, quantize(x, scheme))

    @needs_gpu
    def test_graph(self) -> None:
        """Every scheme in one graph."""
        x = sample(2).cuda()
        for scheme in SCHEMES:
            quantize(x, scheme)
        graph, outs = captured(lambda: [quantize(x, scheme) for scheme in SCHEMES])
        x.copy_(sample(3))
        graph.replay()
        for out, scheme in zip(outs, SCHEMES, strict=True):
            self.assert_bits(out, quantize(sample(3), scheme))

    @needs_gpu
    def test_calibration(self) -> None:
        """Batches on the GPU and on the CPU add up, and the exact percentile stays on the GPU."""
        first, second = sample(4), sample(5) * 8
        for method in ("abs_max", "percentile", "mse", "kl"):
            for scheme in ("int8", "int4:axis=0", "int4:axis=1"):
                mixed, on_cpu = fq.Calibrator(scheme, method), fq.Calibrator(scheme, method)
                for x, given in ((first, first.cuda()), (second, second.cuda()), (first, first)):
                    mixed.update(given)
                    on_cpu.update(x)
                self.assertEqual(mixed.result().range.tolist(), on_cpu.result().range.tolist())
        for axis in (0, 1):
            actual = fq.abs_percentile(first.cuda(), 99, axis=axis)
            self.assert_bits(actual, fq.abs_percentile(first, 99, axis=axis))

    @needs_gpu
    def test_index_beyond_32_bits(self) -> None:
        """The last block lies past element 2^31."""
        x = torch.zeros(2**31 + 32, dtype=torch.bfloat16, device="cuda")
        x[-32], x[-31] = 6.5, 0.5
        fq.fake_quantize(x, "mxfp4", out=x)
        self.assertEqual(x[-32:-30].tolist(), [6, 0.5])
        fq.fake_quantize(x, "int2", out=x)
        self.assertEqual(x[-32:-30].tolist(), [6, 0])


LAYERS = (
    ("int8", "moving_average"),
    ("float8_e4m3fn:axis=1", "window"),
    ("uint4", "running_max"),
    ("nvfp4", "moving_average"),
    ("int4", "learned"),
)


class Layers(Case):
    """FakeQuantize and prepare."""

    def test_training_and_evaluation(self) -> None:
        """With recomputation too, which must not store a second time."""
        for scheme, observer in LAYERS:
            with self.subTest(scheme=scheme):
                on_cpu = fqt.FakeQuantize(scheme, observer)
                layer = copy.deepcopy(on_cpu).to(DEVICE)
                self.assert_passes(layer, on_cpu, sample(0, torch.bfloat16))
                self.assert_passes(
                    lambda x, f=layer: checkpoint(f, x, use_reentrant=False), on_cpu, sample(1) * 3
                )
                self.assert_passes(layer.eval(), on_cpu.eval(), sample(2) * 2)
                self.assert_bits(layer.range, on_cpu.range)

    def test_prepare(self) -> None:
        """The weight is the identity, so that a product's order of sums does not count."""
        linear = torch.nn.Linear(1024, 1024, bias=False)
        torch.nn.init.eye_(linear.weight)
        on_cpu = fqt.prepare(torch.nn.Sequential(linear), "int4:block=32", "int8")
        model = copy.deepcopy(on_cpu).to(DEVICE)
        for seed in range(2):
            actual = both_passes(model, sample(seed).to(DEVICE))
            for ours, expected in zip(actual, both_passes(on_cpu, sample(seed)), strict=True):
                self.assertTrue(torch.equal(ours.cpu(), expected))
        self.assert_bits(model[0].input_quantizer.range, on_cpu[0].input_quantizer.range)

    @needs_gpu
    def test_launches(self) -> None:
        """At most three in training, and one in evaluation."""
        x = sample(3).cuda().requires_grad_()
        for scheme, observer in LAYERS[:-1]:
            layer = fqt.FakeQuantize(scheme, observer).cuda()
            for training, most in ((True, 3), (False, 1)):
                layer.train(training)(x)
                names = kernels(lambda f=layer: f(x))
                self.assertTrue(1 <= len(names) <= most, (scheme, names))

    @needs_gpu
    def test_graph(self) -> None:
        """Evaluation reads the range that replays of a training step have moved."""
        on_cpu, x = fqt.FakeQuantize("int8"), sample(0).cuda()
        layer = copy.deepcopy(on_cpu).cuda()
        layer(x)
        on_cpu(sample(0))
        layer.eval()(x)
        evaluate, evaluated = captured(lambda: layer(x))
        train, trained = captured(lambda: layer.train()(x))
        x.copy_(sample(1) * 4)
        train.replay()
        self.assert_bits(trained, on_cpu(sample(1) * 4))
        evaluate.replay()
        self.assert_bits(evaluated, on_cpu.eval()(sample(1) * 4))


class Compiled(Case):
    """Under torch.compile, with no break in the graph."""

    def test_functions_and_a_layer(self) -> None:
        """Both passes, twice."""

        def around(layer: Callable) -> Callable:
            return lambda x: fq.fake_quantize(layer(fq.cast(x, "bfloat16")), "int4", scale=0.25)

        on_cpu = fqt.FakeQuantize("int8")
        compiled = torch.compile(around(copy.deepcopy(on_cpu).to(DEVICE)), fullgraph=True)
        for seed in range(2):
            self.assert_passes(compiled, around(on_cpu), sample(seed) * (1 + seed))


if __name__ == "__main__":
    unittest.main()
