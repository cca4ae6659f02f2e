"""Draws docs/grids.png: the values that `cast` can return for a few formats."""

from pathlib import Path

import fakequant as fq
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

SMALL = ["int4", "float4_e2m1fn", "float6_e2m3fn"]
WIDE = ["int8", "float6_e3m2fn", "float8_e3m4", "float8_e4m3fn", "float8_e5m2"]


def draw(axes: Axes, names: list[str], positive_only: bool) -> None:
    every_float16 = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = every_float16[np.isfinite(every_float16)].astype(np.float32)
    for row, name in enumerate(names):
        grid = np.unique(fq.cast(x, name))
        grid = grid[grid > 0] if positive_only else grid
        color = "tab:orange" if name.startswith("int") else "tab:blue"
        axes.vlines(grid, row - 0.3, row + 0.3, color=color, linewidth=0.8)
        axes.annotate(
            f"{grid.max():g}", (grid.max(), row), (5, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.tick_params(left=False)
    axes.spines[["left", "right", "top"]].set_visible(False)


def main() -> None:
    figure, (top, bottom) = plt.subplots(
        2, figsize=(9, 4.6), height_ratios=[len(SMALL), len(WIDE)], layout="constrained"
    )
    draw(top, SMALL, positive_only=False)
    top.set_title("Every value, on a linear axis", loc="left")
    bottom.set_xscale("log", base=2)
    draw(bottom, WIDE, positive_only=True)
    bottom.set_title("Positive values, on a logarithmic axis", loc="left")
    figure.savefig(Path(__file__).with_name("grids.png"), dpi=110)


if __name__ == "__main__":
    main()
