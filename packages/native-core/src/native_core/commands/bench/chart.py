"""The results as a picture: for each workload, how far each library is from the floor."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from native_core.commands.bench.measure import Result
from native_core.commands.bench.summary import by_family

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
    height = 1.6 + 0.2 * max(map(len, families.values()))
    figure = Figure(figsize=(5.5 * len(families), height), layout="constrained")
    figure.suptitle(f"Device time over the memory floor, {device} (lower is better)")
    panels = figure.subplots(1, len(families), squeeze=False)[0]
    for axes, (family, rows) in zip(panels, families.items(), strict=True):
        ratios = [{n: t / (row.floor_us or 1) for n, t in _times(row).items()} for row in rows]
        peers = sorted({name for row in rows for name in row.peers_us})
        styles = _STYLES | {
            name: _PEER_STYLES[i % len(_PEER_STYLES)] for i, name in enumerate(peers)
        }
        for name, (marker, colour) in styles.items():
            if points := [(row[name], at) for at, row in enumerate(ratios) if name in row]:
                xs, ys = zip(*points, strict=True)
                axes.scatter(
                    xs, ys, 22, colour, marker=marker, label=name, zorder=3 + (name == _OURS)
                )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=8)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.grid(color="#e4e4e4")
        axes.set_title(family)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.04), ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path)
