"""Each row's ratio to its best peer, on a logarithmic scale."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.speed.formatting import classify_ratio, format_number

FASTER, BELOW_GOAL, SLOWER, FOREGROUND = "#2a78b8", "#e0a030", "#c8442f", "#222222"
COLOURS = {"met": FASTER, "": FASTER, "missed": BELOW_GOAL, "slower": SLOWER}
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "seamkit"}


@matplotlib.rc_context(STYLE)
def draw_chart(comparisons, file):
    canvas = Figure((9, 1.1 + 0.23 * len(comparisons)), layout="constrained", facecolor="white")
    axes = canvas.subplots()
    for row, comparison in enumerate(comparisons):
        peer, ratio, goal = min(comparison.get_ratios(), key=lambda entry: entry[1])
        axes.barh(row, ratio - 1, 0.7, left=1, color=COLOURS[classify_ratio(ratio, goal)])
        axes.plot(goal or [], [row] * bool(goal), "|", color=FOREGROUND, markersize=11)
        position = {"xy": (1.01, row), "xycoords": axes.get_yaxis_transform(), "va": "center"}
        axes.annotate(f"{format_number(ratio)}x  {peer}", **position)
    axes.set_yticks(
        range(len(comparisons)), [comparison.title.replace("`", "") for comparison in comparisons]
    )
    axes.set_xscale("log")
    ticks = [0.25, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(ylim=(len(comparisons) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel("The best peer's time divided by seamkit's")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e4e4e4")
    axes.spines[:].set_visible(False)
    labels = {"faster": FASTER, "faster, short of the goal": BELOW_GOAL, "slower": SLOWER}
    legend_handles = [Patch(color=colour, label=label) for label, colour in labels.items()]
    legend_handles.append(
        Line2D([], [], marker="|", markersize=11, linestyle="", color=FOREGROUND, label="goal")
    )
    canvas.legend(handles=legend_handles, loc="outside upper center", ncols=4, frameon=False)
    canvas.savefig(file, metadata={"Date": None, "Creator": None})
