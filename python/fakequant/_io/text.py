"""Names, figures and tables as text."""

import math
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes what would break a line, or what a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def decibels(snr_db: float) -> str:
    return "exact" if snr_db == math.inf else f"{snr_db:z.1f}"


def percent(share: float) -> str:
    return "0" if share == 0 else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def dimensions(shape: tuple[int, ...] | None) -> str:
    return "x".join(map(str, shape or ()))


def table(rows: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are flush left, and the others flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{'<' if i < left else '>'}{n}}}" for i, n in enumerate(widths))
    return "\n".join(template.format(*row).rstrip() for row in cells)
