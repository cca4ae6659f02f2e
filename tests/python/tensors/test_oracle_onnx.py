"""The `divide` arithmetic against ONNX Runtime's QuantizeLinear and DequantizeLinear."""

import fakequant as fq
import numpy as np
import onnxruntime
import pytest
import reference
from onnx import TensorProto, helper
from support import assert_same_bits, finite_only, generator, probes, varied, with_neighbours

INTEGERS = ["int4", "uint4", "int8", "uint8", "int16", "uint16"]
FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def run_onnx(x, name, scale, zero_point, **attributes):
    element = getattr(TensorProto, name.replace("_", "").upper())
    constants = [
        helper.make_tensor("s", TensorProto.FLOAT, scale.shape, scale.ravel().tolist()),
        helper.make_tensor("z", element, scale.shape, zero_point.ravel().tolist()),
    ]
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    ends = [[helper.make_tensor_value_info(end, TensorProto.FLOAT, x.shape)] for end in "xy"]
    graph = helper.make_graph(nodes, "round_trip", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


def scaled_probes(name, scale):
    with np.errstate(all="ignore"):
        return finite_only(with_neighbours(probes(name, np.float32) * scale, np.float32))


@pytest.mark.parametrize("scale", [1.0, 0.1, 0.0173, 3.0])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_per_tensor(name, scale):
    format, scale = reference.parse_format(name), np.array(scale, np.float32)
    x = scaled_probes(name, scale)
    for zero_point in (int(format.min), 3, int(format.max) - 1):
        actual = fq.fake_quantize(x, f"{name}:symmetric=false", scale=scale, zero_point=zero_point)
        assert_same_bits(actual, run_onnx(x, name, scale, np.array(zero_point)), x)


@pytest.mark.parametrize("scale", [1.0, 0.1, 3.0])
@pytest.mark.parametrize("name", FLOATS)
def test_floats_per_tensor(name, scale):
    scale = np.array(scale, np.float32)
    x = scaled_probes(name, scale)
    assert_same_bits(
        fq.fake_quantize(x, name, scale=scale), run_onnx(x, name, scale, np.array(0)), x
    )


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", INTEGERS)
def test_channels_and_blocks(name, axis, block):
    x, format = varied((18, 40, 34)), reference.parse_format(name)
    scheme = fq.Scheme(name, axis=axis, block=block, symmetric=False)
    scale = fq.quantize(x, scheme).scale
    zero_point = generator(name).integers(int(format.min), int(format.max), scale.shape, np.int32)
    expected = run_onnx(x, name, scale, zero_point, axis=axis, block_size=block or 0)
    assert_same_bits(fq.fake_quantize(x, scheme, scale=scale, zero_point=zero_point), expected, x)
