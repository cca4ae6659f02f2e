"""The torch operators, and compiled calls against eager ones, which other tests check."""

import fakequant as fq
import fakequant.torch
import numpy as np
import pytest
import torch
from support import assert_same_bits, run_python, to_numpy, to_torch, varied
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

SHAPE = (2, 6, 5, 8)
ASYMMETRIC = "uint4:axis=1,symmetric=false"
STOCHASTIC = "int4:rounding=stochastic"
OPERATORS = torch.ops.fakequant

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.mT.repeat_interleave(2, -1)[..., ::2].mT,
    "broadcast": lambda x: x[:1, :, :1].expand(x.shape),
}


@pytest.fixture(autouse=True)
def no_autograd_cache():
    # A cached graph would hide a change to the formulas inside an operator.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def data(shape=SHAPE, layout="contiguous", key=0):
    return LAYOUTS[layout](to_torch(varied(shape, key=key)))


def steps():
    return torch.linspace(0.05, 0.3, SHAPE[1])


def zeros():
    return torch.tensor([-1, 2.5, 3, 7.2, 15, 17])


def results(function, *inputs):
    """A function's outputs, and each input's gradient."""
    torch.manual_seed(0)
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [data(y.shape, key=1).to(y.dtype) for y in outputs])
    return [*outputs, *(each.grad for each in leaves)]


def assert_same_results(actual, expected, *inputs):
    pairs = zip(results(actual, *inputs), results(expected, *inputs), strict=True)
    for index, (first, second) in enumerate(pairs):
        assert_same_bits(to_numpy(first), to_numpy(second), context=f"in result {index}")


def chain(x, scale, zero_point, limit):
    """Every operator. No gradient is a sum of several, which a compiler could reorder."""
    x = fq.fake_quantize(x, ASYMMETRIC, scale=scale, zero_point=zero_point)
    x = fq.fake_quantize(x, "int8:block=4x4", range=limit, estimator="identity")
    x = fq.quantize_gradient(x, "float8_e5m2:rounding=stochastic")
    x = fq.fake_quantize(x, STOCHASTIC, scale=0.1)
    x = fq.fake_quantize(x, "nvfp4")
    return fq.cast(x, "float6_e2m3fn", rounding="stochastic")


def chain_inputs(shape=SHAPE, layout="contiguous"):
    return data(shape, layout), steps(), zeros(), torch.tensor(1.5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cast", ("int4", "stochastic", True, -3, None, 5, 4)),
        ("fake_quantize", (False, "mxfp4")),
        ("fake_quantize", (True, STOCHASTIC, None, torch.ones(()), None, None, 0, torch.tensor(3))),
        ("fake_quantize", (True, ASYMMETRIC, steps().requires_grad_(), None, torch.ones(()))),
        ("quantize_gradient", ("int4:axis=1", steps())),
    ],
)
def test_opcheck_of_the_differentiable_operators(name, arguments):
    x = data(layout="channels_last").requires_grad_()
    torch.library.opcheck(getattr(OPERATORS, name).default, (x, *arguments))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", ["int4:axis=1", STOCHASTIC, "int4:block=2x4"])
def test_opcheck_of_the_kernels_and_their_strides(scheme, layout):
    x, out_grad, scale = data(layout=layout), data(key=1), torch.tensor(0.1)
    per_group = fq.quantize(x, scheme).scale
    # Tracing is the slow part, and does not depend on the scheme.
    whole = (scheme, layout) == (STOCHASTIC, "channels_last")
    options = {} if whole else {"test_utils": ("test_schema", "test_faketensor")}
    for operator, *arguments in [
        (OPERATORS.cast_kernel, "int4", fq.Scheme(scheme).rounding, True),
        (OPERATORS.fake_quantize_kernel, True, scheme),
        (OPERATORS.clipped_gradient_kernel, out_grad, scheme, scale),
        (OPERATORS.learned_gradient_kernel, out_grad, True, scheme, per_group),
        (OPERATORS.learned_gradient_kernel, out_grad, False, scheme, None, scale),
    ]:
        torch.library.opcheck(operator.default, (x, *arguments), **options)
        # opcheck compares shapes and dtypes, but not strides.
        on_meta = (each.to("meta") if torch.is_tensor(each) else each for each in arguments)
        meta = torch.empty_strided(x.shape, x.stride(), device="meta")
        real, fake = operator(x, *arguments), operator(meta, *on_meta)
        for a, b in zip(real, fake, strict=True) if isinstance(real, tuple) else [(real, fake)]:
            assert (a.shape, a.stride()) == (b.shape, b.stride())


def test_opcheck_of_the_seed_operators():
    torch.library.opcheck(OPERATORS.draw_seed.default, (torch.empty(0),))
    torch.library.opcheck(OPERATORS.copy_with_seed.default, (data((4, 6)).T, torch.tensor(1)))


@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_one_graph_serves_every_shape(layout):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(chain, counter, dynamic=True)
    for shape in [(2, 6, 5, 8), (3, 6, 9, 37)]:
        assert_same_results(function, chain, *chain_inputs(shape, layout))
        # Nor does use with another framework call for a new graph.
        fq.cast(np.float16(1), "int4")
    assert counter.frame_count == 1


def test_inductor_gives_the_eager_bits():
    # These spare it most of its runs of the C++ compiler.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    # It ignores the first if it has compiled before, and would keep that code for other processes.
    options["fx_graph_cache"] = False
    function = compiled(chain, "inductor", dynamic=True, options=options)
    assert_same_results(function, chain, *chain_inputs(layout="channels_last"))


def test_every_way_to_give_a_format_a_scheme_and_a_scale():
    scheme, float8, int6 = fq.Scheme("int4", block=4), fq.FloatFormat(4, 3), fq.IntFormat(6)
    array, tensor_scale, seed = steps().numpy(), torch.tensor(0.01), torch.tensor([4])

    def function(x):
        x = fq.quantize_gradient(x, scheme)
        return (
            fq.cast(x, float8, saturate=False),
            fq.cast(x, torch.float8_e5m2, rounding="up"),
            fq.cast(x, fq.FloatFormat(3, 2), rounding="stochastic", seed=-3, offset=2**63 + 5),
            fq.fake_quantize(x, scheme),
            fq.fake_quantize(x, int6, range=2),
            fq.fake_quantize(x, fq.Scheme("int4", axis=1), scale=array),
            fq.fake_quantize(x, ASYMMETRIC, scale=0.1, zero_point=[0, 1, 2, 3, 4, 5]),
            fq.fake_quantize(x, "nvfp4", tensor_scale=tensor_scale),
            fq.fake_quantize(x, STOCHASTIC, seed=seed, random_bits=3),
            fq.cast(x.detach(), "int4", out=torch.empty_like(x)) + x,
        )

    assert_same_results(compiled(function), function, data())


def test_a_new_scheme_compiles_again_and_an_equal_one_or_a_new_seed_does_not():
    def function(x, scheme, seed):
        return fq.fake_quantize(x, scheme, seed=seed)

    counter = CompileCounterWithBackend("aot_eager")
    fast, x = compiled(function, counter, dynamic=True), data()
    for seed, text in enumerate([STOCHASTIC, STOCHASTIC, "int8:block=2", "int8:block=2"], 10):
        scheme = fq.Scheme(text)
        assert torch.equal(fast(x, scheme, seed), function(x, scheme, seed))
    assert counter.frame_count == 2


def test_equal_stochastic_calls_draw_apart():
    function = compiled(lambda x: [fq.fake_quantize(x, STOCHASTIC) for _ in range(2)])
    x = data().requires_grad_()
    assert len({to_numpy(y).tobytes() for y in (*function(x), *function(x))}) == 4


def test_state_that_changes_after_the_call():
    def step(x, state):
        y = fq.fake_quantize(x, STOCHASTIC, scale=state[0], seed=state[1])
        state[0].mul_(2)
        state[1].add_(1)
        return y

    def twice(function):
        def run(x):
            state = torch.tensor(0.05), torch.tensor(1)
            return function(x, state), function(x, state)

        return run

    assert_same_results(twice(compiled(step)), twice(step), data())


def test_checkpointing_inside_a_graph():
    def recomputed(*inputs):
        return checkpoint(chain, *inputs, use_reentrant=False)

    assert_same_results(compiled(recomputed), chain, *chain_inputs())


def test_autocast():
    def layer(x, weight, scale):
        y = x @ fq.fake_quantize(weight, "int4", scale=scale)
        return fq.fake_quantize(fq.quantize_gradient(y, "mxfp8"), "int8", range=2.0)

    def by_hand(x, weight, scale):
        y = x.bfloat16() @ fq.fake_quantize(weight, "int4", scale=scale).bfloat16()
        return fq.fake_quantize(fq.quantize_gradient(y, "mxfp8"), "int8", range=2.0)

    automatic = torch.autocast("cpu", torch.bfloat16)
    inputs = data((4, 8)), data((8, 40)), torch.tensor(0.1)
    assert_same_results(automatic(layer), by_hand, *inputs)
    assert_same_results(automatic(compiled(layer)), by_hand, *inputs)


def test_inference_mode_and_export():
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return chain(*inputs)

    x, scale, _, limit = chain_inputs()
    inputs = x, scale, torch.arange(6.0), limit
    assert_same_results(torch.export.export(Model(), inputs).module(), chain, *inputs)
    with torch.inference_mode():
        outputs = [(torch.manual_seed(0), each(*inputs))[1] for each in (compiled(chain), chain)]
    assert torch.equal(*outputs)


def test_codes_are_computed_between_graphs():
    def function(x):
        return fq.dequantize(fq.quantize(x + 1, "int4:axis=1", scale=0.5)) * 2

    assert torch.equal(torch.compile(function, backend="aot_eager")(data()), function(data()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fq.fake_quantize(x, "itn4"), "itn4.*int4"),
        (lambda x: fq.fake_quantize(x, "int4:axis=1", scale=[1, 2]), r"have shape \(6,\)"),
        (lambda x: fq.fake_quantize(x, "nvfp4", tensor_scale=x.sum()), "tensor_scale requires"),
        (lambda x: fq.quantize_gradient(x, "int4:axis=4"), "axis must be from -4 to 3"),
        (lambda x: fq.quantize_gradient(x, "int4:axis=1", scale=[1, 2]), r"have shape \(6,\)"),
    ],
)
def test_a_mistake_is_named_in_the_forward_call(function, message):
    # The compiler wraps what is raised while it traces.
    with pytest.raises((ValueError, RuntimeError), match=message):
        compiled(function)(data().requires_grad_())


def test_the_first_call_of_all_may_be_traced_with_paddle_imported_after_torch():
    source = """
import torch, fakequant as fq, fakequant.torch
import paddle, fakequant.paddle
from torch.utils.checkpoint import checkpoint

def block(x):
    x = fq.fake_quantize(fq.cast(x, "float8_e4m3fn"), "int4", scale=1.0)
    return fq.quantize_gradient(x, "int4", scale=2.0)

x = torch.tensor([1.3, 9.0], requires_grad=True)
function = lambda x: checkpoint(block, x, use_reentrant=False)
y = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
y.backward(torch.tensor([3.5, 3.5]))
print(y.tolist(), x.grad.tolist(), block(paddle.to_tensor([1.3, 9.0])).tolist())
"""
    assert run_python(source).splitlines()[-1] == "[1.0, 7.0] [4.0, 0.0] [1.0, 7.0]"
