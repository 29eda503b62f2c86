"""One chart of jtrain's speed beside its peers."""

from pathlib import Path

_PEERS = ("flax", "optax", "PyTorch", "grain", "separate")


def draw(rows: list[list[str]], path: Path, title: str) -> None:
    """Draws a bar for each peer in the rows of the printed table."""
    from matplotlib.figure import Figure

    bars, work = {}, ""
    for row in rows:
        work = row[0] or work
        if row[1].startswith(_PEERS):
            bars[f"{work}  ·  {row[1]}"] = float(row[3])
    figure = Figure(figsize=(9.5, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes, ratios = figure.subplots(), list(bars.values())
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.4, 200), xlabel=f"peer's time / jtrain's time ({title})")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
