"""Learned scales and zero points (LSQ), and `quantize_gradient`, in torch."""

import weakref

import fakequant as fq
import numpy as np
import pytest
import reference
import torch
from reference.groups import Groups
from support import (
    assert_same_bits,
    each_dtype,
    generator,
    randomness,
    run_python,
    to_numpy,
    to_torch,
    varied,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

SHAPE = (3, 6, 40)
GRANULARITIES = ["", "axis=0", "axis=1", "axis=-1", "block=16", "block=4,axis=1", "block=-1"]
GRANULARITIES += ["block=4x16"]


def leaf(values):
    return to_torch(np.array(values, getattr(values, "dtype", np.float32))).requires_grad_()


def text(name, *options):
    return f"{name}:{','.join(filter(None, options))}".rstrip(":")


def groups_of(scheme, shape=SHAPE):
    parsed = reference.parse_scheme(scheme)
    return Groups(shape, parsed.axis, parsed.block)


def steps(scheme, about):
    return np.float32(generator(scheme).uniform(about / 2, about * 2, groups_of(scheme).shape))


@np.errstate(invalid="ignore")
def expected_gradients(x, upstream, scheme, **given):
    """LSQ's terms in float64, each summed over its group, and the error that float32 may make."""
    result = reference.simulate(x, scheme, **given)
    groups, wide = groups_of(scheme, x.shape), x.astype(np.float64)
    top = reference.cast(np.array([np.inf]), scheme.partition(":")[0])[0]
    per_step = top if "range" in given else 1
    step = groups.spread(np.float64(given.get("scale", given.get("range")))) / per_step
    level = result.levels - groups.spread(np.float64(given.get("zero_point", 0)))

    def total(terms):
        terms = np.where(np.isnan(wide), 0, terms * upstream.astype(np.float64))
        return np.bincount(groups.index.ravel(), terms.ravel()).reshape(groups.shape)

    size = np.sign(upstream.astype(np.float64)) * (np.abs(level) + 1)
    return {
        "output": result.output,
        "x": np.where(result.inside, upstream, np.zeros_like(upstream)),
        "step": total(np.where(result.inside, level - wide / step, level)) / per_step,
        "zero_point": total(np.where(result.inside, 0, -step)),
        "step_error": 1e-6 * total(size) / per_step,
        "zero_point_error": 1e-6 * total(size * step),
    }


def check_learned(x, scheme, view=lambda x: x, **given):
    upstream, options = varied(x.shape, x.dtype, key=1), randomness(scheme)
    tensor, leaves = leaf(x), {name: leaf(values) for name, values in given.items()}
    y = fq.fake_quantize(view(tensor), scheme, **leaves, **options)
    y.backward(to_torch(upstream))

    expected = expected_gradients(x, upstream, scheme, **given, **options)
    assert 0 < np.count_nonzero(expected["x"]) < x.size
    assert_same_bits(to_numpy(y), expected["output"], x)
    assert_same_bits(to_numpy(tensor.grad), expected["x"], x)
    for name, each in leaves.items():
        key = name if name == "zero_point" else "step"
        error = np.abs(to_numpy(each.grad) - expected[key])
        assert (error <= expected[f"{key}_error"]).all(), name


@pytest.mark.parametrize(
    ("value", "expected"), [(0.25, [1, -0.25, 0]), (7.25, [1, -0.25, 0]), (7.75, [0, 7, -1])]
)
def test_lsq_by_hand(value, expected):
    x, scale, zero_point = leaf([value]), leaf(1), leaf(0)
    # The gradient of a sum arrives with stride 0.
    fq.fake_quantize(x, "int4:symmetric=false", scale=scale, zero_point=zero_point).sum().backward()
    assert [each.grad.item() for each in (x, scale, zero_point)] == expected


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    ("name", "option", "given", "about"),
    [
        ("int4", "", "scale", 0.1),
        ("int4", "arithmetic=reciprocal,rounding=stochastic", "scale", 0.1),
        ("float4_e2m1fn", "", "scale", 0.1),
        ("int4", "", "range", 1),
        ("int8", "arithmetic=paddle", "range", 1),
    ],
)
def test_learned_scale(name, option, given, about, granularity):
    scheme, x = text(name, option, granularity), varied(SHAPE)
    x[0, 1, 2:5] = np.nan, np.inf, -np.inf
    check_learned(x, scheme, **{given: steps(scheme, about)})


def asymmetric(granularity):
    scheme = text("uint4", "symmetric=false", granularity)
    zero_point = np.float32(generator(scheme).integers(16, size=groups_of(scheme).shape))
    return scheme, {"scale": steps(scheme, 0.1), "zero_point": zero_point}


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)], ids=str)
def test_learned_zero_point_in_any_memory_order(granularity, order):
    scheme, given = asymmetric(granularity)
    check_learned(
        varied(SHAPE), scheme, lambda x: x.permute(order).contiguous().permute(order), **given
    )


@each_dtype
def test_learned_scales_for_each_dtype(dtype):
    scheme, given = asymmetric("axis=1")
    check_learned(varied(SHAPE, dtype), scheme, **given)


@pytest.mark.parametrize("estimator", ["clipped", "identity"])
@pytest.mark.parametrize("learned", [{"scale"}, {"zero_point"}, {"x", "scale"}])
def test_one_number_for_all_groups_and_only_some_gradients(learned, estimator):
    x, upstream = varied(SHAPE), varied(SHAPE, key=1)
    scheme, values = "uint4:symmetric=false,block=16", {"scale": 0.125, "zero_point": 5.0}
    tensors = {k: leaf(v).requires_grad_(k in learned) for k, v in {"x": x, **values}.items()}
    fq.fake_quantize(scheme=scheme, estimator=estimator, **tensors).backward(to_torch(upstream))

    expected = expected_gradients(x, upstream, scheme, **values)
    assert {name for name, each in tensors.items() if each.grad is not None} == learned
    for name, key in (("scale", "step"), ("zero_point", "zero_point")):
        if name in learned:
            assert tensors[name].grad.item() == pytest.approx(expected[key].sum(), rel=1e-4)
    if "x" in learned:
        assert_same_bits(tensors["x"].grad, expected["x"] if estimator == "clipped" else upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_learned_zero_point_is_rounded_and_clamped(dtype):
    x, scheme = varied((5, 40)), "uint4:axis=0,symmetric=false"
    zero_point = torch.tensor([2.5, 3.5, 6.75, -3, 40], dtype=dtype, requires_grad=True)
    given = {"scale": 0.125, "zero_point": [2, 4, 7, 0, 15]}
    expected = expected_gradients(x, np.ones_like(x), scheme, **given)

    y = fq.fake_quantize(to_torch(x), scheme, scale=0.125, zero_point=zero_point)
    y.sum().backward()
    assert_same_bits(to_numpy(y), expected["output"], x)
    assert zero_point.grad.tolist() == expected["zero_point"].tolist()
    assert zero_point.grad[3:].all()
    for evaluation in (torch.no_grad, torch.inference_mode):
        with evaluation():
            q = fq.quantize(to_torch(x), scheme, scale=0.125, zero_point=zero_point)
            assert q.zero_point.tolist() == given["zero_point"]
            assert torch.equal(fq.fake_quantize(y, scheme, scale=0.125, zero_point=zero_point), y)


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_gradients_equal_those_of_torch(axis):
    scheme, given = asymmetric("" if axis is None else f"axis={axis}")
    x, upstream = varied(SHAPE), to_torch(varied(SHAPE, key=1))

    def gradients(function):
        leaves = [leaf(x), *(leaf(np.atleast_1d(each)) for each in given.values())]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, upstream, allow_unused=True)

    def ours(x, scale, z):
        return fq.fake_quantize(x, scheme + ",arithmetic=reciprocal", scale=scale, zero_point=z)

    def learnable(*tensors):
        if axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(*tensors, 0, 15)
        return torch._fake_quantize_learnable_per_channel_affine(*tensors, axis, 0, 15)

    def clipped(x, scale, z):
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, scale.item(), int(z.item()), 0, 15)
        return torch.fake_quantize_per_channel_affine(x, scale.detach(), z.int(), axis, 0, 15)

    actual, expected = gradients(ours), gradients(learnable)
    for peer in (expected, gradients(clipped)):
        assert torch.equal(actual[0], peer[0])
        assert torch.equal(actual[1], peer[1])
    torch.testing.assert_close(actual[2:], expected[2:], rtol=1e-4, atol=1e-4)


def test_second_derivative_with_a_learned_scale():
    x, scale = leaf([0.25, 2.25, 9]), leaf(1)
    loss = (fq.fake_quantize(x, "int4", scale=scale) ** 2).sum()
    x_grad, scale_grad = torch.autograd.grad(loss, (x, scale), create_graph=True)
    assert (x_grad.tolist(), scale_grad.item()) == ([0, 4, 0], 4 * -0.25 + 14 * 7)
    second = torch.autograd.grad(x_grad.sum(), (x, scale), retain_graph=True)
    assert (second[0].tolist(), second[1].item()) == ([2, 2, 0], 2 * -0.25 * 2)
    with pytest.raises(NotImplementedError, match="learned scale"):
        scale_grad.backward()


def test_forward_mode_refuses_a_learned_scale():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scale = forward_ad.make_dual(torch.tensor(1.0), torch.tensor(1.0))
        fq.fake_quantize(torch.ones(3), "int4", scale=scale)


@pytest.mark.parametrize(
    ("function", "keeps_x"),
    [
        (lambda x: fq.fake_quantize(x, "int4", scale=leaf(1)), True),
        (lambda x: fq.fake_quantize(x, "int4", scale=1, estimator="identity"), False),
        (lambda x: fq.cast(x, "int4"), False),
        (lambda x: fq.quantize_gradient(x, "int4", scale=1), False),
    ],
    ids=["learned", "identity", "cast", "quantize_gradient"],
)
def test_at_most_the_input_is_saved(function, keeps_x):
    x, saved = leaf(varied(SHAPE)) + 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = function(x)
    assert [each.data_ptr() for each in saved if each.numel() > 1] == [x.data_ptr()] * keeps_x
    storage = weakref.ref(x.untyped_storage())
    del x, saved[:]
    assert (storage() is not None) == keeps_x
    y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_clipped_gradient_saves_a_mask_and_not_x(compiled):
    def function(x):
        return fq.fake_quantize(x, "int4", scale=1)

    source, saved = leaf([[-9, 7.25, 7.5], [np.nan, -8.5, 1]]), []
    x = (source + 0).T
    call = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = call(x)
    assert [(each.element_size(), each.numel()) for each in saved] == [(1, 6)]
    x.detach().zero_()
    y.backward(torch.arange(1.0, 7).view(3, 2))
    assert source.grad.tolist() == [[0, 3, 0], [2, 4, 6]]


@pytest.mark.parametrize(
    ("function", "expected"), [(fq.fake_quantize, [0.3, 0]), (fq.quantize_gradient, [0, 3])]
)
def test_scales_are_read_in_the_forward_call(function, expected):
    x, scale = leaf([1, 9]), torch.tensor(1.0)
    y = function(x, "int4", scale=scale)
    scale *= 4
    y.backward(torch.tensor([0.3, 2.6]))
    assert x.grad.tolist() == pytest.approx(expected)


@each_dtype
@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("float8_e5m2", {}),
        ("nvfp4", {}),
        ("nvfp4", {"tensor_scale": 0.01}),
        ("int4:axis=1", {"range": np.arange(1, 7, dtype=np.float32)}),
        ("uint4:symmetric=false", {"scale": 0.25, "zero_point": 3}),
        ("int4:rounding=stochastic", {"seed": 3, "offset": 5, "random_bits": 4}),
    ],
)
def test_quantize_gradient(scheme, given, dtype):
    x, upstream = varied(SHAPE, dtype), varied(SHAPE, dtype, key=1)
    upstream[0, 1, 2:5] = np.nan, np.inf, -np.inf
    tensor = leaf(x)
    y = fq.quantize_gradient(tensor, scheme, **given)
    y.backward(to_torch(upstream))
    assert_same_bits(to_numpy(y), x)
    expected = reference.fake_quantize(upstream, scheme, **given)
    expected[0, 1, 2:5] = upstream[0, 1, 2:5]
    assert_same_bits(to_numpy(tensor.grad), expected, upstream)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    ("granularity", "shape"),
    [("", ()), ("", (1, 1)), ("axis=0", ()), ("axis=0", (2,)), ("block=2", (2, 1))],
    ids=str,
)
def test_the_clipped_gradient_with_every_form_of_scale(granularity, shape, dtype):
    for zero_point in 1, to_torch(np.ones(shape, dtype)):
        x, scale = leaf([[5, 40], [-9, -1.5]]), to_torch(np.full(shape, 2, dtype))
        scheme = text("uint4", granularity, "symmetric=false")
        y = fq.fake_quantize(x, scheme, scale=scale, zero_point=zero_point)
        scale *= 100
        y.sum().backward()
        assert y.tolist() == [[4, 28], [-2, -2]]
        assert x.grad.tolist() == [[1, 0], [0, 1]]


def test_loss_scaling_sees_an_overflow():
    weight = torch.nn.Parameter(torch.ones(32, dtype=torch.float32))
    scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**16), torch.optim.SGD([weight], lr=1)
    scaler.scale(fq.quantize_gradient(weight.half(), "int8", scale=1).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), weight.tolist()) == (2.0**15, [1] * 32)


def test_quantize_gradient_of_a_sum_is_stochastic_for_each_element():
    x = torch.zeros(10**6, requires_grad=True)
    y = fq.quantize_gradient(x, "int8:rounding=stochastic", scale=1, seed=1)
    (y.sum() * 0.25).backward()
    assert set(x.grad.unique().tolist()) == {0, 1}
    assert x.grad.mean().item() == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fq.quantize_gradient(x, "int4", scale=1),
        lambda x: fq.fake_quantize(x, "int4", scale=leaf(1)),
        lambda x: fq.fake_quantize(x, "int4", scale=1),
        lambda x: fq.cast(x, "int4"),
    ],
    ids=["quantize_gradient", "learned", "clipped", "cast"],
)
def test_an_in_place_relu_on_the_result(function):
    x = leaf([[-2, 1], [3, -4]])
    hidden = (x * 1).t()
    (function(hidden).relu_() + hidden).sum().backward()
    assert (hidden.tolist(), x.grad.tolist()) == ([[-2, 3], [1, -4]], [[1, 2], [2, 1]])


@pytest.mark.parametrize("wrap", [np.asarray, to_torch], ids=["numpy", "torch"])
def test_quantize_gradient_with_no_gradient_to_quantize(wrap):
    assert_same_bits(fq.quantize_gradient(wrap(varied(SHAPE)), "int4"), varied(SHAPE))


def test_the_seed_is_drawn_in_the_forward_call():
    def gradient(between):
        torch.manual_seed(0)
        x = leaf(varied(SHAPE))
        y = fq.quantize_gradient(x, "int4:rounding=stochastic")
        between()
        return torch.autograd.grad(y, x, x.detach())[0]

    assert torch.equal(gradient(lambda: None), gradient(lambda: torch.manual_seed(1)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_draws(reentrant):
    def block(x, scale):
        y = fq.fake_quantize(x.sin(), "int4:rounding=stochastic", scale=scale)
        return fq.quantize_gradient(y, "float8_e5m2:rounding=stochastic") ** 2

    def gradients(function, seed=0):
        torch.manual_seed(seed)
        x, scale = leaf(varied(SHAPE)), leaf(0.1)
        function(x, scale).backward(x.detach())
        return torch.cat([x.grad.ravel(), scale.grad[None]])

    recomputed = gradients(lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant))
    assert torch.equal(recomputed, gradients(block))
    assert not torch.equal(recomputed, gradients(block, seed=1))


BOTH_FRAMEWORKS = """
import fakequant.paddle, fakequant.torch
import fakequant as fq, numpy as np, paddle, torch
from support import assert_same_bits, varied

x, upstream = varied((6, 40)), varied((6, 40), key=1)
steps, zeros = np.abs(varied((6, 3))) / 8 + 0.01, np.float32(np.arange(6) * 3.5 - 2)
CALLS = [
    (fq.fake_quantize, "int4:arithmetic=paddle", dict(range=np.float32(1.5))),
    (fq.fake_quantize, "float8_e4m3fn:arithmetic=divide,block=16", dict(scale=steps / 64)),
    (fq.fake_quantize, "int4:arithmetic=divide,rounding=stochastic", dict(scale=np.float32(0.1))),
    (fq.fake_quantize, "uint4:arithmetic=reciprocal,axis=0,symmetric=false",
     dict(scale=steps[:, 0], zero_point=zeros)),
    (fq.quantize_gradient, "float8_e5m2:arithmetic=divide,rounding=stochastic", dict()),
]

def results(leaf, function, scheme, given):
    leaves = dict((name, leaf(np.array(value))) for name, value in dict(x=x, **given).items())
    y = function(scheme=scheme, seed=5, **leaves)
    y.backward(leaf(upstream).detach())
    return [each.detach().numpy() for each in (y, *(each.grad for each in leaves.values()))]

compared = 0
for call in CALLS:
    first = results(lambda values: torch.tensor(values, requires_grad=True), *call)
    second = results(lambda values: paddle.to_tensor(values, stop_gradient=False), *call)
    for a, b in zip(first, second, strict=True):
        assert a.any()
        assert_same_bits(a, b, context=call[1])
        compared += 1
print(compared)
"""


def test_paddle_then_torch_in_one_process_give_the_same_bits():
    """test_torch_library.py imports them in the other order."""
    assert run_python(BOTH_FRAMEWORKS).splitlines()[-1] == "15"
