"""The results as a picture: for each workload, how far each library is from the floor."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from native_core.tools.bench.measure import Result
from native_core.tools.bench.summary import by_family

_MOST_PANELS = 2
_OURS = "native-ops"
_STYLES = {_OURS: ("o", "#d6451b"), "aten": ("s", "#555555"), "torch.compile": ("^", "#2a7ab9")}
_PEER_STYLES = [("D", "#2e9e5b"), ("v", "#8e5bb5")]


def require(path: Path) -> None:
    """Fail before the run on what would fail after it."""
    if find_spec("matplotlib") is None:
        raise SystemExit("--chart needs matplotlib: pip install matplotlib")
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise SystemExit(f"cannot draw to {path}: name a .svg, .png or .pdf in an existing folder")


def _times(result: Result) -> dict[str, float]:
    times = {_OURS: result.ours_us, "aten": result.aten_us, "torch.compile": result.compile_us}
    return {name: time for name, time in times.items() if time} | result.peers_us


def draw(results: Sequence[Result], device: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    families = by_family([result for result in results if result.error is None])
    if not families:
        return
    # A few families get a line for each workload, and more get one line each.
    panels = {name: {row.name: [row] for row in rows} for name, rows in families.items()}
    if len(families) > _MOST_PANELS:
        panels = {"Each mark is a workload": dict(families)}
    pitch = 0.2 if len(families) <= _MOST_PANELS else 0.45
    height = 1.6 + pitch * max(map(len, panels.values()))
    figure = Figure(figsize=(max(5.5 * len(panels), 9), height), layout="constrained")
    figure.suptitle(f"Device time over the memory floor, {device} (lower is better)")
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(grid, panels.items(), strict=True):
        _draw_panel(axes, title, lines)
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path)


def _draw_panel(axes: Any, title: str, lines: Mapping[str, Sequence[Result]]) -> None:
    placed = [(at, row) for at, rows in enumerate(lines.values()) for row in rows]
    peers = sorted({name for _, row in placed for name in row.peers_us})
    styles = _STYLES | dict(zip(peers, cycle(_PEER_STYLES)))
    spread = 0.7 / len(styles) if len(placed) > len(lines) else 0
    for rank, (name, (marker, colour)) in enumerate(styles.items()):
        lift = spread * (rank - (len(styles) - 1) / 2)
        timed = [(at, row) for at, row in placed if name in _times(row)]
        if points := [(_times(row)[name] / (row.floor_us or 1), at + lift) for at, row in timed]:
            xs, ys = zip(*points, strict=True)
            axes.scatter(xs, ys, 16, colour, marker=marker, label=name, zorder=3 + (name == _OURS))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(lines)), list(lines), fontsize=8)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.grid(color="#e4e4e4")
    axes.set_title(title)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=4, frameon=False)
