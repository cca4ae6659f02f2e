"""Draws bench_peers.py's figures as the README's chart."""

import matplotlib.pyplot as plt

SERIES = {
    "fakequant": "#1f6feb",
    "fastest compiled peer": "#e0a030",
    "fastest eager peer": "#9aa4af",
}


def bars_of(figures):
    """One (figure, peer) for each of SERIES, or None where a row has no such peer."""
    peers = sorted((figure, name) for name, figure in figures.items() if name != "fakequant")
    compiled = [peer for peer in peers if peer[1].endswith("compiled")]
    eager = [peer for peer in peers if peer not in compiled]
    return [(figures["fakequant"], ""), *(each[0] if each else None for each in (compiled, eager))]


def draw_panel(axes, title, rows):
    for row, figures in enumerate(rows.values()):
        for place, (bar, series) in enumerate(zip(bars_of(figures), SERIES, strict=True)):
            if bar is None:
                continue
            copies, peer = bar
            label = series if row == 0 else None
            drawn = axes.barh(
                row + 0.27 * (place - 1), copies, 0.25, color=SERIES[series], label=label
            )
            text = f"{copies:.{1 if copies < 10 else 0}f}  {peer.removesuffix(', compiled')}"
            axes.bar_label(drawn, [text], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)


def draw(panels, path):
    """`panels` maps a title to rows, which map each operation to each library's time, in copies."""
    size = 11, 0.5 * max(map(len, panels.values())) + 1.4
    figure, all_axes = plt.subplots(
        1, len(panels), figsize=size, layout="constrained", sharex=True, sharey=True
    )
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
        draw_panel(axes, title, rows)
    axes.set_xlim(0.4, 4 * axes.get_xlim()[1])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(SERIES))
    figure.supxlabel("time from Python on one thread, in copies of the tensor", fontsize=10)
    figure.savefig(path, dpi=100)
