"""Check fakequant on PyTorch's CUDA tensors, against its own results on the CPU.

It needs a GPU, so `make gpu-check` runs it and pytest does not.
"""

import unittest

import fakequant as fq
import torch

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


class OnCuda(unittest.TestCase):
    """Each result has the bits of the CPU's."""

    def assert_bits(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Compare bytes, so that the sign of zero counts."""
        self.assertTrue(actual.is_cuda)
        pair = (t.cpu().contiguous().view(torch.uint8) for t in (actual, expected))
        self.assertTrue(torch.equal(*pair))

    def test_dtypes_and_views(self) -> None:
        """Whole, unaligned and transposed."""
        views = (lambda x: x, lambda x: x.flatten()[1:-999].view(1000, -1), lambda x: x.t())
        for dtype in DTYPES:
            x = sample(0, dtype)
            for scheme in SCHEMES:
                for index, view in enumerate(views):
                    with self.subTest(dtype=dtype, scheme=scheme, view=index):
                        actual = quantize(view(x.cuda()), scheme)
                        self.assert_bits(actual, quantize(view(x), scheme))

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

    def test_graph(self) -> None:
        """The capture fails if a call waits for the device."""
        x = sample(2).cuda()
        for scheme in SCHEMES:
            quantize(x, scheme)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outs = [quantize(x, scheme) for scheme in SCHEMES]
        x.copy_(sample(3))
        graph.replay()
        for out, scheme in zip(outs, SCHEMES, strict=True):
            self.assert_bits(out, quantize(sample(3), scheme))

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

    def test_index_beyond_32_bits(self) -> None:
        """The last block lies past element 2^31."""
        x = torch.zeros(2**31 + 32, dtype=torch.bfloat16, device="cuda")
        x[-32], x[-31] = 6.5, 0.5
        fq.fake_quantize(x, "mxfp4", out=x)
        self.assertEqual(x[-32:-30].tolist(), [6, 0.5])
        fq.fake_quantize(x, "int2", out=x)
        self.assertEqual(x[-32:-30].tolist(), [6, 0])


if __name__ == "__main__":
    unittest.main()
