"""Replace one table of docs/performance.md by the results of a benchmark.

python -m benchmarks.report gpu-kernels results.json --chart

The page marks each table with `<!-- NAME -->` and `<!-- end -->`. The results are the JSON files of `benchmarks.run`,
`benchmarks.attention` or `benchmarks.programs`.
"""

import argparse
import json
import re
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks import attention, suite
from benchmarks.programs import catalog

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_MEMORY_BOUND = 0.6  # of a copy's bandwidth; a row below this has other work to do, and its share says little


def name_of(row):
    return row.get("workload") or row["program"]


def by_part(rows):
    """The rows in their suite's order, grouped by its parts."""
    suites = [catalog.PARTS] if "program" in rows[0] else [suite.PARTS, attention.PARTS]
    listed = [(part, name) for parts in suites for part, names in parts.items() for name in names]
    if {name_of(row) for row in rows} <= catalog.CPU_MODELS.keys():  # one of them is in the part `models` too
        listed.sort(key=lambda entry: entry[0] != "cpu-models")
    names = [name for _, name in listed]
    rows = sorted(rows, key=lambda row: names.index(name_of(row)))
    return [(part, list(group)) for part, group in groupby(rows, lambda row: listed[names.index(name_of(row))][0])]


def cells_of(row):
    """A row's cells, by the headings of their columns."""
    seconds = row["seconds"]
    peer = min((name for name in seconds if not name.startswith("tunespace")), key=seconds.get)
    cells = {"": f"`{name_of(row)}`", "ratio": f"{row['ratio']:.2f}"}
    cells |= {
        name.removeprefix("tunespace "): f"{x:.2f}" for name, x in row.get("ratios", {}).items() if "after" in name
    }
    if "onnxruntime" in seconds:
        cells["over ONNX Runtime"] = f"{seconds['onnxruntime'] / seconds['tunespace']:.2f}"
    cells |= {"tunespace, µs": microseconds(seconds["tunespace"]), "peer, µs": microseconds(seconds[peer])}
    cells["fastest peer"] = peer
    if (share := row.get("bandwidth", 0) / row.get("copy_bandwidth", 1)) >= _MEMORY_BOUND:
        cells["of a copy's bandwidth"] = f"{share:.0%}"
    return cells | ({"family": row["family"]} if "family" in row else {})


def microseconds(seconds):
    return f"{seconds * 1e6:,.{1 if seconds < 1e-3 else 0}f}"


def table(parts):
    lines = []
    for part, rows in parts:
        mean = geometric_mean(row["ratio"] for row in rows)
        lines += [{"": f"**{part}**, geometric mean", "ratio": f"**{mean:.2f}**"}, *map(cells_of, rows)]
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    cells = [headings, ["---"] * len(headings), *([line.get(each, "") for each in headings] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def chart(parts, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tunespace", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 1 + 0.26 * sum(len(rows) for _, rows in parts)), layout="constrained")
    for part, rows in parts:
        bars = axes.barh(list(map(name_of, rows)), [row["ratio"] for row in rows], label=part)
        axes.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("the fastest peer's time over ours")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=6, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help="the name in the page's mark")
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--chart", action="store_true", help="also draw the page's chart from these results")
    arguments = parser.parse_args()
    rows = [row for path in arguments.results for row in json.loads(path.read_text())["rows"]]
    if failed := [name_of(row) for row in rows if not row.get("ratio")]:
        parser.error(f"these rows have no ratio, and a table without them would mislead: {', '.join(failed)}")
    parts = by_part(rows)
    marked = rf"(?<=<!-- {re.escape(arguments.table)} -->\n).*?(?=<!-- end -->)"
    page, found = re.subn(marked, lambda _: f"\n{table(parts)}\n\n", PAGE.read_text(), count=1, flags=re.DOTALL)
    if not found:
        parser.error(f"{PAGE} has no table that is marked <!-- {arguments.table} -->")
    if arguments.chart:
        chart(parts, PAGE.with_name("performance.svg"))
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
