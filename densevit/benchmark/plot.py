"""The plot of `densevit benchmark`: a panel for each figure and a bar for each config."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from densevit.benchmark.measurement import Figures
from densevit.data.captions import caption, save_figure

OURS, PEER = "#2f6f9f", "#a0a0a0"


def plot(results: Sequence[Figures], peer: str | None, path: Path) -> None:
    names = [result["name"] for result in results]
    bars = [_values(result["steps"], "ours") | result["scores"] for result in results]
    colours = [OURS] * len(bars)
    if peer:
        names, colours = [*names, f"peer: {peer}"], [*colours, PEER]
        bars.append(_values(results[0]["steps"], "peer"))
    titles = list(dict.fromkeys(title for bar in bars for title in bar))
    figure = Figure((3 + 1.9 * len(titles), 1.2 + 0.35 * len(bars)), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True)
    for panel, title in zip(panels, titles, strict=True):
        drawn = panel.barh(range(len(bars)), [bar.get(title, 0) for bar in bars], color=colours)
        labels = [f"{bar[title]:,.{0 if bar[title] >= 100 else 1}f}" if title in bar else "" for bar in bars]
        panel.bar_label(drawn, labels, padding=2, fontsize=9)
        panel.set_title(title, fontsize=10, loc="left")
        panel.set_xticks([])
        panel.margins(x=0.35)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(bars)), [caption(name, 44) for name in names], parse_math=False)
    panels[0].invert_yaxis()
    save_figure(figure, path, dpi=150)


def _values(steps: Figures, side: str) -> dict[str, float]:
    name, last = list(steps.items())[-1]
    values = {
        "parameters\n(millions)": last["sides"][side]["parameters"] / 1e6,
        f"{name}\nMACs (G)": last["sides"][side]["macs"] / 1e9,
    }
    for name, step in steps.items():
        values[f"{name}\ntime (ms)"] = step["sides"][side]["time"]["median"] * 1e3
        values[f"{name}\npeak memory (MiB)"] = step["sides"][side]["peak_memory"] / 2**20
    return values
