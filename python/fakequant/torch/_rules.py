"""The rules of PyTorch's own layers."""

from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .._layers.site import Site
from .._model.rules import Coverage
from . import _compat
from ._prepare import MODELS, STOCK, TORCH, Unsplit

_OUT_IN = ("out", "in")


def _linear(layer: Any) -> Coverage:
    return Coverage(TORCH.geometry(layer).sites(), mixins=(Unsplit,))


def _bilinear(layer: Any) -> list[Site]:
    first, second = Site.input(0, -1, layer.in1_features), Site.input(1, -1, layer.in2_features)
    weight = Site.weight("weight", _OUT_IN, transposed_groups=0)
    return [first, second, weight, Site.gradient(-1, layer.out_features)]


def _embedding(layer: Any) -> Coverage | str:
    if layer.sparse or layer.max_norm is not None:
        return "it has sparse=True or a max_norm, which need the parameter itself"
    # As the head that may be tied to it: a row is an output.
    return Coverage([Site.weight("weight", _OUT_IN, include="embedding")], mixins=(Unsplit,))


def _cell(layer: Any) -> list[Site]:
    weights = [Site.weight(name, _OUT_IN) for name in ("weight_ih", "weight_hh")]
    return [Site.input(0, -1, layer.input_size), *weights]


def run_recurrent(layer: Any, input: Any, hx: Any = None) -> Any:
    if (quantizer := layer.input_quantizer) is not None:
        is_packed = isinstance(input, PackedSequence)
        input = input._replace(data=quantizer(input.data)) if is_packed else quantizer(input)
    _compat.list_recurrent_weights(layer)
    return layer._plain.forward(layer, input, hx)


def _recurrent(layer: Any) -> Coverage:
    names = [name for name in _compat.recurrent_names(layer) if name.startswith("weight")]
    input = Site("input", "input", {"in": -1}, layer.input_size)
    return Coverage([input, *(Site.weight(name, _OUT_IN) for name in names)], run_recurrent)


MODELS.rules.add(_linear, *STOCK, "transformers.pytorch_utils.Conv1D")
MODELS.rules.add(_bilinear, nn.Bilinear)
MODELS.rules.add(_embedding, nn.Embedding, nn.EmbeddingBag, any_forward=True)
MODELS.rules.add(_cell, nn.RNNCell, nn.LSTMCell, nn.GRUCell)
MODELS.rules.add(_recurrent, nn.RNN, nn.LSTM, nn.GRU)
