"""The deployed model: each site's codes and scales of evaluation, in NumPy.

Nothing is computed until it is asked for, nothing is kept, and the model does not change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from .._layers.codes import Codes, codes_of, observed_scales, scheme_of
from .._layers.quantizer import Quantizer
from .._layers.ranges import naming
from .._model.framework import Framework
from .._model.patterns import Named, lineage
from .._model.sites import Row, table
from .._tensors.adapters import Tensor
from .._tensors.arrays import check_readable
from .._tensors.functional import Quantized
from .._tensors.scales import Scales


def exporting(name: str, quantizer: Quantizer) -> AbstractContextManager[None]:
    """Names the quantizer and its scheme in a refusal."""
    return naming("export", f"{name} ('{quantizer._settings.scheme}')".lstrip())


def held_tensors(layer: Any) -> dict[str, Tensor]:
    """Its own parameters and buffers, under all of their names."""
    # Both frameworks take a prefix, whether to go into sublayers, and whether to drop duplicates.
    return dict((*layer.named_parameters("", False, False), *layer.named_buffers("", False, False)))


def weight_rows(named: Named) -> dict[str, list[Row]]:
    """By the name of each weight: its row, or one for each of its experts."""
    found: dict[str, list[Row]] = {}
    for row in table(named):
        if row.layer is not None:
            found.setdefault(row.name, []).append(row)
    return found


class DeployedSite:
    """A row of the table of sites."""

    def __init__(self, model: "DeployedModel", row: Row) -> None:
        self._model, self.row, self.quantizer = model, row, row.quantizer
        self.role, self.scheme = row.quantizer._plan.role, scheme_of(row.quantizer)

    def naming(self) -> AbstractContextManager[None]:
        return exporting(self.row.path, self.quantizer)

    def whole(self) -> AbstractContextManager[None]:
        """Within it, all that the site's codes and scales depend on can be read."""
        peers = self.quantizer._peers
        tensors = [(each.layer, each.name) for each in peers] + [(self.row.layer, self.row.key)]
        if self.quantizer._observer == "learned":
            tensors += [(q, "range") for q in (self.quantizer, *(p.quantizer for p in peers))]
        return self._model.whole([each for each in tensors if each[0] is not None])

    def codes(self) -> Codes:
        """Of a site that has `row.layer`."""
        with self.whole():
            check_readable(self.row.name, weight := self.row.weight())
            return codes_of(self.quantizer, weight)

    def matrix(self) -> Quantized:
        """Of a linear layer, with a row for each output. The scheme still has the layer's axes."""
        q = self.codes().quantized
        if self._model._framework.geometry(self.row.layer).out_first:
            return q
        arrays = Scales.of(q).given() | {"codes": q.codes}
        return replace(q, **{name: each.T.copy() for name, each in arrays.items()})

    def scales(self) -> Scales:
        """Of an activation. It is empty if they are computed from each input."""
        with self.whole():
            return observed_scales(self.quantizer) if self.quantizer._keeps_range() else Scales()


class DeployedModel:
    def __init__(self, framework: Framework, named: Named) -> None:
        framework.onload(named)
        self._framework, self._layers = framework, dict(named)
        self._names = {id(layer): name for name, layer in reversed(named)}
        self._resident: set[int] = set()
        rows: dict[tuple[int, int], Row] = {}
        for row in table(named):
            rows.setdefault((id(row.quantizer), id(row.layer)), row)
        # All that evaluation applies, each under its first name.
        self.sites = [
            DeployedSite(self, row)
            for row in rows.values()
            if row.quantizer.enabled and row.quantizer._plan.role != "gradient"
        ]

    @contextmanager
    def whole(self, tensors: list[tuple[Any, str]]) -> Iterator[None]:
        """The one place that fetches. Within it, each layer has all of its tensor of that name."""
        needed = []
        for layer, key in tensors:
            # A parent may hold the tensors of all its sublayers.
            needed += [self._layers[each] for each in sorted(lineage(self._names[id(layer)]))]
            if key not in held_tensors(layer):
                # It is computed, perhaps from theirs.
                needed += [each for _, each in self._framework.named_layers(layer)]
            for adapter in getattr(layer, "_adapters", ()):
                needed += [each for _, each in self._framework.named_layers(adapter)]
        with ExitStack() as stack:
            for layer in needed:
                if id(layer) not in self._resident:
                    stack.enter_context(self._framework.resident(layer))
                    self._resident.add(id(layer))
                    stack.callback(self._resident.remove, id(layer))
            yield
