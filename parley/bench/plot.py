"""Throughput against latency."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

Point = tuple[float, float, int]  # tokens a second, seconds of latency, clients


def draw(path: Path | str, title: str, series: Mapping[str, Sequence[Point]]) -> None:
    """The path's suffix chooses the format."""
    figure = Figure(figsize=(7, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for label, points in series.items():
        rates, latencies, _ = zip(*points, strict=True)
        (line,) = axes.plot(rates, latencies, marker="o", label=label)
        for rate, latency, clients in points:
            axes.annotate(
                str(clients), (rate, latency), (-7, 5), textcoords="offset points", color=line.get_color(), ha="right"
            )
    axes.margins(0.08)
    axes.set(xlabel="Tokens a second, over all clients", ylabel="Latency, seconds", xlim=(0, None), ylim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(title="Numbers are clients", frameon=False)
    figure.savefig(path)
