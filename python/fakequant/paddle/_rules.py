"""The rules of Paddle's own layers."""

from typing import Any

from paddle import nn

from .._layers.site import Site
from .._model.experts import expert_sites
from .._model.rules import Coverage
from . import _compat
from ._prepare import MODELS, PADDLE, STOCK, RecurrentItems

_OUT_IN = ("out", "in")


def _linear(layer: Any) -> list[Site]:
    return PADDLE.geometry(layer).sites()


def _bilinear(layer: Any) -> list[Site]:
    outputs, first, second = layer.weight.shape
    weight = Site.weight("weight", _OUT_IN, transposed_groups=0)
    return [Site.input(0, -1, first), Site.input(1, -1, second), weight, Site.gradient(-1, outputs)]


def _embedding(layer: Any) -> list[Site] | str:
    if _compat.needs_own_weight(layer):
        return "it has sparse=True or a max_norm, which need the parameter itself"
    # As the head that may be tied to it: a row is an output.
    return [Site.weight("weight", _OUT_IN, include="embedding")]


def _cell(layer: Any) -> list[Site]:
    sites = [Site.input(0, -1, layer.input_size)]
    sites += [Site.weight(name, _OUT_IN) for name in ("weight_ih", "weight_hh")]
    if getattr(layer, "proj_size", 0):
        sites.append(Site.weight("weight_ho", ("in", "out")))
    return sites


def run_recurrent(layer: Any, *args: Any, **kwargs: Any) -> Any:
    _compat.list_recurrent_weights(layer)
    return layer._plain.forward(layer, *args, **kwargs)


def _recurrent(layer: Any) -> Coverage | None:
    if not layer.could_use_cudnn:
        return None  # It calls its cells.
    names = [name for name in PADDLE.own_parameters(layer) if name.startswith("weight")]
    sites = [Site.input(0, -1, layer.input_size), *(Site.weight(each, _OUT_IN) for each in names)]
    cells = [each for each in layer.sublayers() if isinstance(each, nn.RNNCellBase)]
    return Coverage(sites, run_recurrent, absorbs=cells, mixins=(RecurrentItems,))


MODELS.rules.add(lambda layer: expert_sites(PADDLE, layer), nn.Layer, any_forward=True)
MODELS.rules.add(_linear, *STOCK)
MODELS.rules.add(_bilinear, nn.Bilinear)
MODELS.rules.add(_embedding, nn.Embedding, any_forward=True)
MODELS.rules.add(_cell, nn.SimpleRNNCell, nn.LSTMCell, nn.GRUCell)
MODELS.rules.add(_recurrent, nn.SimpleRNN, nn.LSTM, nn.GRU)
