"""Where a model's tensors are rounded for an engine, as plain data."""

from typing import Any, NamedTuple


class Place(NamedTuple):
    """A tensor at a boundary of a layer, where a hook can replace it."""

    layer: str
    # Which of the layer's calls.
    turn: int
    # "in" or "out".
    side: str
    # A position among the arguments or the outputs, or a keyword.
    slot: int | str


class Point(NamedTuple):
    """A tensor that the engine keeps in integers."""

    name: str
    place: Place
    # What makes it: "layer", "add", "mean", or else "float mean" or "float".
    maker: str
    # The points of a group share one range.
    group: int
    # The integer layer whose options it takes.
    owner: str
    # Whether it is never negative, and its limit if it has one, as after a fused ReLU6.
    is_positive: bool = False
    limit: float | None = None
    # Whether that activation comes after the place, so that the hook has to apply it.
    clamps: bool = False
    # Whether others read the tensor later, without crossing a boundary.
    in_place: bool = False


class Call(NamedTuple):
    """One call of an integer layer."""

    layer: str
    turn: int
    # The group of its input, and the point of its output if that is rounded.
    group: int
    point: int | None
    # The batch norm that is folded into it.
    norm: str | None
    # Of its input.
    rank: int


class GraphPlan(NamedTuple):
    points: list[Point]
    calls: list[Call]
    # The groups of two operands and of their sum.
    adds: list[tuple[int, int, int]]
    # The groups of a tensor and of its mean, and how many values a mean takes.
    means: list[tuple[int, int, int]]
    # How often the model calls each layer that is named above.
    turns: dict[str, int]
    # What stays in float, with the reason.
    islands: dict[str, str]

    @classmethod
    def read(cls, lists: Any) -> "GraphPlan":
        """From what JSON makes of one."""
        points, calls, adds, means, turns, islands = lists
        points = [Point(name, Place(*place), *rest) for name, place, *rest in points]
        adds, means = ([tuple(each) for each in found] for found in (adds, means))
        return cls(points, [Call(*each) for each in calls], adds, means, dict(turns), dict(islands))
