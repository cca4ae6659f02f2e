"""`prepare`'s arguments, and the settings that they give each site of each layer."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .. import _checks
from .._layers.settings import Settings
from .._layers.site import Site
from .._scheme import as_scheme
from .patterns import Finder, patterns

# What `include` takes, and whose scheme each has unless it is given its own.
EXTRAS = {"embedding": "weight", "attention": "activation", "kv_cache": "activation"}
_SCHEMES = {"weight": "weight", "input": "activation", "output": "activation"}
_OBSERVERS = {"weight": "weight_observer", "activation": "observer"}


class Options:
    """The arguments that an override can change. An extra is None, True or a scheme."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self._settings = {key: self._checked(key) for key in (*_OBSERVERS, "gradient", *EXTRAS)}

    def _checked(self, key: str) -> Settings | None:
        values, like = self.values, EXTRAS.get(key, key)
        scheme = values[like] if key in EXTRAS and values[key] is True else values[key]
        if scheme is None:
            return None
        observer = values[_OBSERVERS[like]] if like in _OBSERVERS else None
        if key == "kv_cache" and observer is None and as_scheme(scheme)._has_two_levels:
            observer = "moving_average"  # All tokens of a cache have one tensor scale.
        rest = values["window_size"], values["estimator"], values["moving_rate"]
        return Settings.checked(scheme, observer, *rest)

    def settings(self, site: Site) -> Settings | None:
        found = self._settings.get(site.include or _SCHEMES.get(site.role, site.role))
        is_blocked = site.obstacle and found and (site.role != "weight" or found.needs_axes())
        return None if is_blocked else found

    def changed(self, changes: Mapping[str, Any]) -> "Options":
        return Options({**self.values, **changes})


class BySite(Options):
    """Settings that are already chosen."""

    def __init__(self, settings: dict[str, Settings]) -> None:
        self._by_site = settings

    def settings(self, site: Site) -> Settings | None:
        return self._by_site.get(site.name)


def included(include: object) -> tuple[dict[str, Any], set[str]]:
    """The value of each extra, and those that were asked for by name."""
    if not isinstance(include, str | Collection):
        raise _checks.wrong_type("include", f"some of {', '.join(EXTRAS)}, or 'all'", include)
    chosen = {}
    for each in [include] if isinstance(include, str) else include:
        key = _checks.text("each item of include", each).strip().lower()
        if key not in (*EXTRAS, "all"):
            raise ValueError(f"include takes {', '.join(EXTRAS)} or all, got {each!r}")
        chosen[key] = include[each] if isinstance(include, Mapping) else True
    values = {key: chosen.get(key, chosen.get("all")) for key in EXTRAS}
    return values, {key for key in EXTRAS if chosen.get(key) is not None}


def overridden(
    defaults: Options, overrides: object, finder: Finder, layers: Mapping[int, Sequence[Site]]
) -> dict[int, Options]:
    """The options of each of `layers`, which gives their sites by their ids."""
    if not isinstance(overrides, Mapping):
        raise _checks.wrong_type("overrides", "a dict from name patterns to dicts", overrides)
    options = dict.fromkeys(layers, defaults)
    for pattern in patterns("overrides", overrides):
        changes = overrides[pattern]
        if not isinstance(changes, Mapping):
            example = "a dict, such as {'weight': 'int8'}"
            raise _checks.wrong_type(f"overrides[{pattern!r}]", example, changes)
        for key in changes.keys() - defaults.values.keys():
            known = ", ".join(defaults.values)
            raise ValueError(f"overrides[{pattern!r}] takes {known}, got {key!r}")
        found = [
            key for key in finder.within(finder.matches("overrides", pattern)) if key in options
        ]
        changed = {old: old.changed(changes) for old in {options[key] for key in found}}
        options.update({key: changed[options[key]] for key in found})
        if all(
            s.include and options[k].values[s.include] is None for k in found for s in layers[k]
        ) and not (found and changes.keys() & EXTRAS):
            raise ValueError(f"overrides pattern {pattern!r} matches no layer that is quantized")
    return options
