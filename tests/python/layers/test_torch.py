"""What only PyTorch's layers must fit: the compiler, autocast, attention and transformers."""

import copy
import pickle

import fakequant as fq
import fakequant.torch as fqt
import pytest
import torch
from layers.frameworks import TORCH, each_traced_case, gradients_of, images, network, state_of
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel


@each_traced_case
def test_a_compiled_model_trains_as_an_eager_one(deferred, options):
    def train(compiled):
        model = fqt.prepare(network(TORCH), **options)
        optimizer = TORCH.sgd(model.parameters(), 0.01)
        if deferred:
            fqt.update_on_step(model, optimizer)
        call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        for step in range(3):
            optimizer.zero_grad()
            # A bare sum's gradient has strides of 0 only in eager mode, and BLAS may then add in
            # another order.
            call(images(TORCH, step, batch=2 + step)).square().sum().backward()
            optimizer.step()
        model.eval()
        return state_of(TORCH, model), gradients_of(TORCH, model), call(images(TORCH)).tolist()

    assert train(compiled=True) == train(compiled=False)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_two_compiled_calls_before_one_backward(checkpointed):
    def train(compiled):
        layer = fqt.FakeQuantize("int4", "learned")
        optimizer = TORCH.sgd(layer.parameters(), 0.01)
        if checkpointed:
            fqt.update_on_step(layer, optimizer)

        def call(x):
            return (TORCH.checkpointed(layer, x) if checkpointed else layer(x)).square()

        call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
        for step in range(2):
            (call(images(TORCH, step, 3)) + call(images(TORCH, step))).sum().backward()
            optimizer.step()
        return state_of(TORCH, layer), gradients_of(TORCH, layer)

    assert train(compiled=True) == train(compiled=False)


def test_inductor_keeps_the_state_and_the_bits():
    layer = fqt.FakeQuantize("int4:axis=1", channels=4)
    twin = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True)
    for step in range(3):
        x = images(TORCH, step).detach().contiguous(memory_format=torch.channels_last)
        assert torch.equal(compiled(x), twin(x.contiguous()))
    assert state_of(TORCH, layer) == state_of(TORCH, twin)


@pytest.mark.parametrize(
    "scheme", ["int8", "uint8:axis=1,symmetric=false", "nvfp4", "int4:block=2"]
)
def test_the_observer_passes_opcheck(scheme):
    layer, x = fqt.FakeQuantize(scheme, "moving_average"), images(TORCH).detach()
    layer(x)
    head, state = (x, scheme, "moving_average"), (layer.range, layer.count, layer.history)
    torch.library.opcheck(
        torch.ops.fakequant.observe, (*head, "store", *state, layer.pending, layer.share)
    )
    torch.library.opcheck(torch.ops.fakequant.peek, (*head, "defer", *state, layer.share))


def test_autocast_rounds_the_float32_weight():
    model = fqt.prepare(network(TORCH), "int4:axis=out", "int8", observer="learned")
    with torch.autocast("cpu", torch.bfloat16):
        hidden = model[:3](images(TORCH))
        y = model[3](hidden)
        weight = fq.fake_quantize(model[3].weight, "int4:axis=0")
        expected = nn.functional.linear(fq.fake_quantize(hidden, "int8"), weight, model[3].bias)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, expected)
    y.sum().backward()
    assert {each.grad.dtype for each in model.parameters()} == {torch.float32}


def test_an_encoders_fast_path_is_closed():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 1)
    rounded, x = copy.deepcopy(model), torch.randn(2, 3, 8)
    for weight in (each for each in rounded.parameters() if each.ndim == 2):
        weight.data = fq.fake_quantize(weight.data, "int2")
    padding = torch.tensor([[False, False, True]] * 2)
    fqt.prepare(model.eval(), weight="int2")
    with torch.no_grad():
        y = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(y, rounded(x, src_key_padding_mask=padding))
    assert all("norm" in name for name in fqt.summary(model).left)
    assert fqt.unprepare(model).use_nested_tensor
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_transformers_conv1d():
    config = GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config).eval()
    rounded, tokens = copy.deepcopy(model), torch.tensor([[1, 5, 9]])
    for name, weight in rounded.named_parameters():
        if ".c_" in name and name.endswith("weight"):
            weight.data = fq.fake_quantize(weight.data, "int4:axis=1")
    fqt.prepare(model, weight="int4:axis=out", exclude="lm_head")
    assert torch.equal(model(tokens).logits, rounded(tokens).logits)
    assert len(fqt.summary(model).quantized) == 4


def test_a_whole_model_pickles():
    model = fqt.prepare(network(TORCH), "int4", "int4", outputs="1")
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(twin(images(TORCH)), model(images(TORCH)))


def test_a_model_prepared_on_the_meta_device():
    model = nn.Sequential(nn.Linear(2, 2, device="meta"), nn.ReLU())
    fqt.prepare(model, activation="int8:axis=in", outputs={"1": "int8"})
    assert all(value.is_meta for value in model.state_dict().values())
    model.to_empty(device="cpu")[0](torch.tensor([[1.0, 2.0]]))
    assert model[0].input_quantizer.range.tolist() == [1, 2]


def test_state_sized_in_inference_mode_can_train():
    layer = fqt.FakeQuantize("int8:axis=0", "learned")
    with torch.inference_mode():
        layer(torch.ones(2))
    layer(torch.full((2,), 5.0)).sum().backward()
    assert layer.range.grad.tolist() == pytest.approx([1, 1])


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="lazy layer must run once"):
        fqt.prepare(nn.LazyLinear(2), "int8")


def test_a_class_that_derives_from_a_prepared_one_must_go_first():
    model = fqt.prepare(nn.Linear(2, 2), "int8")
    model.__class__ = type("Sharded", (type(model),), {})
    with pytest.raises(ValueError, match="became a Sharded after prepare; undo that first"):
        fqt.unprepare(model)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_linear_layer_takes_a_sparse_input_and_refuses_a_nested_one():
    layer, x = fqt.prepare(nn.Linear(8, 4), "int4", "int4"), torch.randn(5, 8).relu()
    fqt.calibrate(layer, [x.to_sparse()], progress=False)
    assert layer.input_quantizer.range == x.max()
    assert torch.equal(layer.eval()(x.to_sparse()), layer(x))
    with pytest.raises(TypeError, match="no nested tensor"):
        fqt.calibrate(layer, [torch.nested.nested_tensor([x, x[:2]])], progress=False)
