"""Every way in which torch watches a call, against eager calls, which other tests check."""

import copy
import io
from functools import partial

import fakequant as fq
import fakequant.torch as fqt
import pytest
import torch
from support import varied
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functional_call, functionalize, grad, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit import _serialization, _trace
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.")
BLOCKS = fq.Scheme("uint4", block=3, symmetric=False)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def data(key=0, rows=4):
    return torch.from_numpy(varied((rows, 8), key=key))


class Functions(nn.Module):
    def forward(self, x):
        q = fq.quantize(x, BLOCKS)
        return (
            fq.cast(x, "float6_e2m3fn"),
            fq.fake_quantize(x, "int4", scale=0.125),
            fq.fake_quantize(x, "int4:axis=1", range=fq.abs_percentile(x, 70, axis=1)),
            fq.quantize_gradient(x, "int4", scale=0.75),
            fq.dequantize(q),
            q.zero_point,
            fq.quantize(x, "nvfp4").tensor_scale,
        )


def outputs_and_gradients(function, x):
    x = x.clone().requires_grad_()
    outputs = function(x)
    return outputs, [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in outputs[:4]]


def saved_trace(model, x):
    """torch no longer has public names for these."""
    file = io.BytesIO()
    _serialization.save(_trace.trace(model, x), file)
    return _serialization.load(io.BytesIO(file.getvalue()))


def decomposed(model, x):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (x,), dynamic_shapes=shapes).run_decompositions().module()


TRACERS = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "symbolic": lambda model, x: make_fx(
        model, tracing_mode="symbolic", _allow_non_fake_inputs=True
    )(x),
    "pre_dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "functionalize": lambda model, x: functionalize(model),
    "jit": saved_trace,
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": decomposed,
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_of_the_functions_serves_other_inputs_and_trains(tracer):
    graph, x = TRACERS[tracer](Functions(), data()), data(1, rows=7)
    assert_equal(outputs_and_gradients(graph, x), outputs_and_gradients(Functions(), x))


def network(observer="moving_average"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2))
    fqt.prepare(model, "int4:axis=out", "uint4:symmetric=false", observer=observer)
    model(data(2))
    return model


@pytest.mark.parametrize("tracer", ["make_fx", "symbolic", "jit", "fx", "export"])
def test_a_graph_of_a_prepared_model_rounds_and_trains(tracer):
    model, x = network().eval(), data(1)
    graph = TRACERS[tracer](copy.deepcopy(model), data())
    assert_equal(graph(x), model(x))
    gradients = []
    for each in graph, model:
        each(x).sum().backward()
        gradients.append({p.shape: p.grad for p in each.parameters()})
    assert gradients[1][(6, 8)].any()
    assert_equal(*gradients)


def test_a_graph_from_training_gives_learned_ranges_their_gradients():
    model, x = network("learned"), 2 * data(1)
    graph = make_fx(copy.deepcopy(model))(data())
    gradients = []
    for each in graph, model:
        each(x).sum().backward()
        gradients.append(sorted(p.grad.flatten().tolist() for p in each.parameters()))
    assert gradients[0] == gradients[1]


def selectively(model, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum().backward()


def counting(model, x):
    with FlopCounterMode(display=False):
        model(x).sum().backward()


@pytest.mark.parametrize("observer", ["moving_average", "learned"])
@pytest.mark.parametrize("step", [selectively, counting])
def test_training_goes_on_under_a_dispatch_mode(step, observer):
    watched, plain, x = network(observer), network(observer), 2 * data()
    step(watched, x)
    plain(x).sum().backward()
    assert_equal(watched.state_dict(), plain.state_dict())
    assert_equal(*[[p.grad for p in each.parameters()] for each in (watched, plain)])


def test_tensors_without_values_give_shapes():
    def described(outputs):
        return [(y.shape, y.dtype) for y in outputs]

    expected = described(Functions()(data().half()))
    assert described(Functions()(data().half().to("meta"))) == expected
    with FakeTensorMode():
        x = torch.ones(4, 8, dtype=torch.float16)
        assert described(Functions()(x)) == expected
    assert described(Functions()(x)) == expected
    assert network().to("meta")(torch.ones(5, 8, device="meta")).shape == (5, 2)
    with pytest.raises(ValueError, match=r"scale must be one number or have shape \(8,\)"):
        fq.fake_quantize(data().to("meta"), "int4:axis=1", scale=torch.ones(3))


def test_vmap_gives_each_item_its_own_ranges():
    batch = torch.stack([data(), 5 * data(1)])
    expected = map(torch.stack, zip(*map(Functions(), batch), strict=True))
    assert_equal(vmap(Functions())(batch), tuple(expected))


def test_vmap_decides_whether_items_share_their_draws():
    def draw(x):
        return fq.cast(x, "int4", rounding="stochastic")

    halves = torch.full((2, 64), 0.5)
    assert torch.equal(*vmap(draw, randomness="same")(halves))
    assert not torch.equal(*vmap(draw, randomness="different")(halves))


def ours(x, scale=0.125):
    return fq.fake_quantize(x, "int4", scale=scale)


def test_transforms_give_the_derivatives_of_torchs_own_quantizer():
    x = data().requires_grad_()
    y = torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -8, 7)
    (mask,) = torch.autograd.grad(y.sum(), x)
    assert 0 < mask.sum() < mask.numel()
    x = x.detach()
    assert_equal(grad(lambda x: vmap(ours)(x).sum())(x), mask)
    assert_equal(vmap(grad(lambda x: ours(x).sum()))(x), mask)
    assert_equal(jacfwd(vmap(ours))(x).sum((2, 3)), mask)
    assert_equal(torch.func.hessian(lambda x: (ours(x) ** 2).sum())(x[0]), 2 * mask[0].diag())
    assert_equal(torch.autograd.functional.jacobian(ours, x[0], vectorize=True), mask[0].diag())

    scale = torch.tensor([0.125], requires_grad=True)
    torch._fake_quantize_learnable_per_tensor_affine(
        x, scale, torch.zeros(1), -8, 7
    ).sum().backward()
    each = vmap(grad(lambda scale, x: ours(x, scale).sum()), (None, 0))(scale.detach(), x)
    torch.testing.assert_close(each.sum(0), scale.grad)


def test_gradients_for_each_sample_of_a_prepared_model():
    model, batch = fqt.prepare(nn.Linear(8, 2), "int4", "int4", gradient="int4"), data()
    model(data(2))
    model.eval()

    def loss(parameters, x):
        return functional_call(model, parameters, (x,)).square().sum()

    parameters = dict(model.named_parameters())
    expected = [torch.autograd.grad(loss(parameters, x), model.weight)[0] for x in batch]
    actual = vmap(grad(loss), (None, 0))(parameters, batch)
    torch.testing.assert_close(actual["weight"], torch.stack(expected))


def test_a_tracer_that_sees_only_the_backward_pass():
    x = data().requires_grad_()
    y = fq.quantize_gradient(ours(x), "int4", scale=0.75)

    def backward(out_grad):
        return torch.autograd.grad(y, x, out_grad, retain_graph=True)

    assert_equal(make_fx(backward)(data(1))(data(2)), backward(data(2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_own_onnx_export_names_the_operator_that_it_lacks():
    with pytest.raises(RuntimeError, match="fakequant::"), torch.no_grad():
        torch.onnx.export(network().eval(), (data(),), io.BytesIO(), dynamo=False)
