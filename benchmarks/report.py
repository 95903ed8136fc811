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

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLUMNS = ("tunespace", "torch", "torch.compile", "numpy", "dlight")


def by_part(rows):
    return [(part, list(group)) for part, group in groupby(rows, lambda x: x["part"])]


def tables(rows):
    columns = [x for x in COLUMNS if any(x in row["seconds"] for row in rows)]
    lines = ["| part | device | over the fastest peer | lowest | over PyTorch eager |", "| --- " * 5 + "|"]
    for part, group in by_part(rows):
        ratios = [x["ratio"] for x in group]
        eager = geometric_mean(
            x["seconds"]["torch"] / x["seconds"]["tunespace"] for x in group if "torch" in x["seconds"]
        )
        lines.append(
            f"| {part} | {group[0]['device']} | **{geometric_mean(ratios):.2f}** | {min(ratios):.2f} | {eager:.2f} |"
        )
    lines += ["", "![Each workload's ratio to its fastest peer](performance.svg)", "", "Times are in microseconds.", ""]
    lines += [f"| workload | ratio | {' | '.join(columns)} | tuning, s | family |", "| --- " * (len(columns) + 4) + "|"]
    for row in rows:
        times = [f"{row['seconds'][x] * 1e6:.1f}" if x in row["seconds"] else "-" for x in columns]
        tuning = "-" if row["tuning_seconds"] is None else f"{row['tuning_seconds']:.0f}"
        lines.append(f"| `{row['workload']}` | {row['ratio']:.2f} | {' | '.join(times)} | {tuning} | {row['family']} |")
    return "\n".join(lines)


def chart(rows, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tunespace", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 1 + 0.26 * len(rows)), layout="constrained")
    for part, group in by_part(rows):
        bars = axes.barh([x["workload"] for x in group], [x["ratio"] for x in group], label=part)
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
    rows = [row for x in arguments.results for row in json.loads(x.read_text())["rows"] if row["ratio"]]
    page, found = re.subn(
        r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)",
        lambda _: tables(rows) + "\n",
        arguments.page.read_text(),
        flags=re.DOTALL,
    )
    if not found:
        parser.error(f"{arguments.page} lacks the lines <!-- results --> and <!-- end of results -->")
    chart(rows, arguments.page.with_name("performance.svg"))
    arguments.page.write_text(page)


if __name__ == "__main__":
    main()
