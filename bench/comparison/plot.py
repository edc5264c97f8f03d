"""Pteron's gain over its best rival in each case, as SVG."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from comparison.results import Section

# Okabe and Ito's colours, which the colour-blind can tell apart.
AHEAD, BEHIND = "#0072b2", "#d55e00"


def plot(sections: Sequence[Section], file: Path) -> None:
    heights = [len(section.gains) for section in sections]
    figure = Figure(figsize=(7.5, 0.4 + 0.28 * sum(heights) + 0.6 * len(heights)), layout="tight")
    panels = figure.subplots(len(sections), squeeze=False, height_ratios=heights)[:, 0]
    for panel, section in zip(panels, sections, strict=True):
        gains = list(section.gains.values())
        colours = [AHEAD if gain >= 1 else BEHIND for gain in gains]
        panel.bar_label(panel.barh(list(section.gains), gains, color=colours), fmt=" %.2f")
        panel.axvline(1, color="black", linewidth=1)
        panel.set_title(section.title, loc="left")
        panel.set_xlim(0, 1.12 * max(2, *gains))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Times better than the best rival")

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pteron"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
