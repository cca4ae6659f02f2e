"""What a model has prepared, as JSON that prepares another of its kind in the same way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._graph.biases import SHIFTS, check_shifts, set_shifts
from .._graph.plan import GraphPlan
from .._graph.runtime import graphs_in
from .._graph.targets import TARGETS
from .._layers import checkpoint
from .._layers.prepared import GRAPH_SLOT, OUTPUT_SLOT, Prepared
from .._layers.settings import Settings
from .._layers.sharing import Peer
from .._scheme import as_scheme
from .._tensors.arrays import Array
from .options import BySite
from .patterns import Named
from .preparation import Preparation, output_owners, settings_of
from .prepare import Models
from .serving import SERVED
from .sites import table
from .targeting import Targeting, sole_graph

# Version 2 adds a target's graph. A description that has none is of version 1.
VERSION = 2
# From the names of layers to those that a file has for them. It leaves out those that have none.
Names = Mapping[str, str]


def _quantizers(named: Named, names: Names) -> list[tuple[str, Any]]:
    """Those that `prepare` made, under the file's names."""
    prepared = {name for name, layer in named if isinstance(layer, Prepared)}
    return [
        (names[row.path], row.quantizer)
        for row in table(named)
        if row.path in names and row.name != row.path
        if row.name.rpartition(".")[0] in prepared
        or row.name.endswith("output")
        or GRAPH_SLOT in row.path
    ]


def describe(named: Named, names: Names) -> dict[str, Any]:
    layers: dict[str, dict[str, int]] = {}
    settings: dict[Settings, int] = {}

    def add(name: str, slots: dict[str, Any]) -> None:
        found = {key: each for key, slot in slots.items() if (each := settings_of(slot))}
        indices = {key: settings.setdefault(each, len(settings)) for key, each in found.items()}
        layers.setdefault(names[name], {}).update(indices)

    for name, layer in named:
        if isinstance(layer, Prepared) and name in names:
            add(name, {each.name: getattr(layer, each.slot) for each in layer._anchors})
    for name, layer in output_owners(named):
        if name in names:
            add(name, {OUTPUT_SLOT: getattr(layer, OUTPUT_SLOT).quantizer})
    quantizers = _quantizers(named, names)
    paths = {id(each): path for path, each in reversed(quantizers)}
    groups = {id(each._peers[0].quantizer): each._peers for _, each in quantizers if each._peers}
    whole = {}
    if graph := sole_graph(named):
        own = [settings.setdefault(each._settings, len(settings)) for each in graph._quantizers()]
        whole = {"graph": {"target": graph._target.name, "plan": graph._plan, "settings": own}}
    served = {"served": target} if (target := vars(named[0][1]).get(SERVED)) else {}
    return (
        whole
        | served
        | {
            "version": VERSION if whole else 1,
            "settings": [vars(each) | {"scheme": str(each.scheme)} for each in settings],
            "layers": layers,
            # For each quantizer of a group, the site's name and whether the others read its weight.
            "shared": [
                {paths[id(q)]: [site, at is not None] for q, at, site in group if id(q) in paths}
                for group in groups.values()
            ],
        }
    )


class _Again(Preparation):
    def add_described(self, layers: dict[str, dict[str, Settings]]) -> None:
        self._cover_attention()
        self._cover_holders()
        by_name = self._finder.layers
        for name, sites in layers.items():
            self._add_layer(name, layer := by_name[name], BySite(sites))
            built = self.built[id(layer)][2] if id(layer) in self.built else ()
            for key in sites.keys() - {*built, OUTPUT_SLOT}:
                raise ValueError(
                    f"the {key} of {name or 'the model'} was rounded, but no rule names it now; "
                    "call register_rule before loading"
                )
        outputs = {
            id(by_name[name]): name for name, sites in layers.items() if OUTPUT_SLOT in sites
        }
        for name in outputs.values():
            site, settings = self._output_site(by_name[name]), layers[name][OUTPUT_SLOT]
            self.outputs.append((by_name[name], self._builder.build(name, site, settings)))
        covered = {id(by_name[name]) for name in layers}
        self._add_needed(covered)
        self._cover_readers(self._names.keys() - covered)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"the description of the prepared layers is damaged: {error!r}") from None


def _read(description: Mapping[str, Any]) -> tuple[list[Settings], dict[str, dict[str, Settings]]]:
    with _reading():
        if description["version"] > VERSION:
            raise ValueError("the model was saved by a newer fakequant")
        settings = [
            Settings(**each | {"scheme": as_scheme(each["scheme"])})
            for each in description["settings"]
        ]
        layers = description["layers"].items()
        return settings, {
            name: {key: settings[at] for key, at in own.items()} for name, own in layers
        }


def _targeting(models: Models[Any], named: Named, description: Mapping[str, Any]) -> Targeting:
    (settings, layers), graph = _read(description), description["graph"]
    with _reading():
        target, plan = TARGETS[graph["target"]], GraphPlan.read(graph["plan"])
        own = [settings[at] for at in graph["settings"]]
    for name in sorted(plan.turns.keys() - dict(named).keys()):
        raise ValueError(f"a model that has a target loads only as its own class, which has {name}")
    preparation = Targeting(models.framework, models.rules, named, BySite({}), target)
    for name, sites in layers.items():
        if sites:
            preparation.add_integer_layer(name, sites["weight"], sites.get("gradient"))
    preparation.set_graph(plan, own)
    return preparation


def prepare_as(
    models: Models[Any], model: Any, names: Names, description: Mapping[str, Any]
) -> None:
    """A layer that the model lacks is passed over, as that of another head would be."""
    named, stored = models.named_layers(model), _read(description)[1]
    if "graph" in description:
        models._attach(model, named, _targeting(models, named, description))
        return
    layers = {name: stored[names[name]] for name, _ in named if names.get(name) in stored}
    if not layers:
        raise ValueError(f"the model has none of the layers that were prepared: {[*stored][:3]}")
    preparation = _Again(models.framework, models.rules, named, BySite({}))
    preparation.add_described(layers)
    models._attach(model, named, preparation)
    if "served" in description:
        vars(model)[SERVED] = description["served"]


def share_as(named: Named, names: Names, description: Mapping[str, Any]) -> None:
    rows = {names[row.path]: row for row in table(named) if row.path in names}
    for group in description["shared"]:
        peers = tuple(
            Peer(rows[path].quantizer, rows[path].layer if is_read else None, site)
            for path, (site, is_read) in group.items()
            if path in rows
        )
        for peer in peers if len(peers) > 1 else ():
            peer.quantizer._peers = peers


def saved_state(named: Named, names: Names) -> dict[str, Array]:
    quantizers = _quantizers(named, names)
    return {
        f"{at}.{key}": x for at, each in quantizers for key, x in checkpoint.saved(each).items()
    }


def load_state(named: Named, names: Names, state: Mapping[str, Array]) -> None:
    """Of every quantizer that `prepare` made, or of none."""
    found: dict[int, tuple[str, Any, dict[str, Array]]] = {}
    for path, quantizer in _quantizers(named, names):
        # A file may have the entries of a layer under any of its names.
        entries = found.setdefault(id(quantizer), (path, quantizer, {}))[2]
        keys = {key: f"{path}.{key}" for key in checkpoint.ENTRIES}
        entries.update({key: state[at] for key, at in keys.items() if at in state})
    new = []
    for path, quantizer, entries in found.values():
        try:
            needed = {checkpoint.HEADER, *checkpoint.saved(quantizer)}
            for key in needed - entries.keys():
                raise ValueError(f"the checkpoint lacks its {key}")
            new.append((quantizer, checkpoint.migrated(quantizer, entries)))
        except ValueError as error:
            raise ValueError(f"cannot load the quantizer {path}: {error}") from None
    for graph in graphs_in(named).values():
        check_shifts(graph, state.get(SHIFTS))
        set_shifts(graph, state[SHIFTS])
    for quantizer, each in new:
        checkpoint.restore(quantizer, each)
