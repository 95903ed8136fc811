"""Turn results of `benchmarks.run` into the table and chart of docs/performance.md.

python -m benchmarks.report results.json [more.json ...]
"""

import argparse
import json
import re
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks.suite import PARTS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLUMNS = ("tunespace", "torch", "torch.compile", "numpy", "dlight", "prepacked")


def read(paths):
    """The rows of the whole space first, then those of each narrower choice; each in the suite's order."""
    rows, order = [], [spec for specs in PARTS.values() for spec in specs]
    for report in (json.loads(path.read_text()) for path in paths):
        choices = report["choices"]
        flags = [f"--only {name}" for name in choices["only"] or ()] + [
            f"--numerics {name}" for name in choices["numerics"]
        ]
        rows += [row | {"flags": " ".join(flags)} for row in report["rows"] if row["ratio"]]
    return sorted(rows, key=lambda row: (row["flags"], [*order, row["workload"]].index(row["workload"])))


def grouped(rows, key):
    return [(value, list(group)) for value, group in groupby(rows, lambda row: row[key])]


def table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def summary(rows):
    lines = []
    for flags, chosen in grouped(rows, "flags"):
        for part, group in grouped(chosen, "part"):
            ratios = [row["ratio"] for row in group]
            eager = [
                row["seconds"]["torch"] / row["seconds"]["tunespace"] for row in group if "torch" in row["seconds"]
            ]
            figures = [f"**{geometric_mean(ratios):.2f}**", f"{min(ratios):.2f}", f"{geometric_mean(eager):.2f}"]
            lines.append([part + (flags and f", `{flags}`"), str(len(group)), group[0]["device"], *figures])
    return table(["part", "rows", "device", "over the fastest peer", "lowest", "over PyTorch eager"], lines)


def times(rows):
    columns, lines = [column for column in COLUMNS if any(column in row["seconds"] for row in rows)], []
    for row in rows:
        cells = [f"{row['seconds'][column] * 1e6:.1f}" if column in row["seconds"] else "-" for column in columns]
        tuning = "-" if row["tuning_seconds"] is None else f"{row['tuning_seconds']:.0f}"
        lines.append([f"`{row['workload']}`", f"{row['ratio']:.2f}", *cells, tuning, row["family"]])
    return table(["workload", "ratio", *(f"{column}, µs" for column in columns), "tuning, s", "family"], lines)


def bandwidths(rows):
    lines = [
        [f"`{row['workload']}`", f"{row['bandwidth'] / 1e12:.2f}", f"{row['bandwidth'] / row['copy_bandwidth']:.0%}"]
        for row in rows
    ]
    return table(["workload", "TB/s of its inputs and outputs", "of a large copy's"], lines)


def results(rows):
    parts = [summary(rows), "![Each workload's ratio to its fastest peer](performance.svg)"]
    for flags, chosen in grouped(rows, "flags"):
        parts += [f"With `{flags}`:"] * bool(flags) + [times(chosen)]
        if bound := [row for row in chosen if "bandwidth" in row]:
            parts.append(bandwidths(bound))
    return "\n\n".join(parts)


def chart(rows, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tunespace", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 1 + 0.26 * len(rows)), layout="constrained")
    for part, group in grouped(rows, "part"):
        bars = axes.barh([row["workload"] for row in group], [row["ratio"] for row in group], label=part)
        axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("the fastest peer's time over ours")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=6, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--page", type=Path, default=PAGE)
    arguments = parser.parse_args()
    rows = read(arguments.results)
    page, found = re.subn(
        r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)",
        lambda _: results(rows) + "\n",
        arguments.page.read_text(),
        flags=re.DOTALL,
    )
    if not found:
        parser.error(f"{arguments.page} lacks the lines <!-- results --> and <!-- end of results -->")
    chart([row for row in rows if not row["flags"]] or rows, arguments.page.with_name("performance.svg"))
    arguments.page.write_text(page)


if __name__ == "__main__":
    main()
