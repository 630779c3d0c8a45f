"""Shows the measured rows as a table and a chart."""

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Column, Table


def print_table(rows):
    figures = ("median ms", "time / first", "rate or note", "warm-up s", "peak MB", "working MB")
    table = Table(
        "case", "contender", *(Column(name, justify="right") for name in figures), box=None
    )
    for row in rows:
        cells = ["missing"]
        if "missing" not in row:
            cells = [
                f"{row['seconds'] * 1e3:.2f}",
                f"{row['ratio']:.2f}",
                row.get("rate", row["note"]),
                f"{row['warm_up']:.1f}",
                *(
                    "" if row[key] is None else f"{row[key] / 1e6:.0f}"
                    for key in ("peak", "working")
                ),
            ]
        table.add_row(row["case"], row["contender"], *cells)
    Console(width=160, markup=False).print(table)


def save_chart(rows, file):
    firsts = {row["case"]: row for row in reversed(rows)}
    others = [row for row in rows if "ratio" in row and row is not firsts[row["case"]]]
    figure = Figure(figsize=(10, 1 + 0.3 * len(others)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['case']}: {row['contender']}" for row in others]
    axes.bar_label(axes.barh(labels, [row["ratio"] for row in others]), fmt="%.2f")
    axes.axvline(1, color="black")
    axes.set_xlabel("time, as a multiple of the first contender's (brojax)")
    axes.invert_yaxis()
    figure.savefig(file)
