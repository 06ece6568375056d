"""One picture of a run: each row's ratio to its peer, beside its target."""

from io import BytesIO

from matplotlib.figure import Figure

from attnkit.bench.contestants import PEERS
from attnkit.bench.report import machine_line
from attnkit.bench.results import Results

_COLOURS = {True: "#2a7f62", False: "#c8553d", None: "#8d99ae"}


def draw(results: Results) -> bytes:
    """The plot as a PNG file."""
    bars = [(row, ratio) for row in results.rows if (ratio := row.ratio(row.subject))]
    figure = Figure(figsize=(10, 1.4 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    places = range(len(bars))
    ratios = [ratio for _, ratio in bars]
    drawn = axes.barh(places, ratios, color=[_COLOURS[row.met] for row, _ in bars])
    labels = [
        f"{ratio:.2f}x " + " / ".join(PEERS[peer] for peer in row.peers if row.value(peer))
        for row, ratio in bars
    ]
    targets = [row.target for row, _ in bars]
    axes.scatter(targets, places, marker="|", s=120, color="black", zorder=3)
    for bar, label, target in zip(drawn, labels, targets, strict=True):
        spot = max(bar.get_width(), target), bar.get_center()[1]
        axes.annotate(label, spot, (5, 0), textcoords="offset points", va="center", fontsize=7)
    names = [f"{row.name.partition('.')[0]}: {row.label}" for row, _ in bars]
    axes.set_yticks(places, names, fontsize=7)
    axes.set_ylim(max(len(bars), 1) - 0.4, -0.6)
    axes.set_xlim(0, 1.3 * max([1.0, *ratios, *targets]))
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set_xlabel("attnkit's speed as a multiple of the peer's; the tick is the target")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(machine_line(results), fontsize=8)
    file = BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()
