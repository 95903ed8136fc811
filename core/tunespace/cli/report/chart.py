"""The coordinates of a chart of time against time. The template draws it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from tunespace.cli.report.stories import Point

WIDTH, HEIGHT = 640, 240
LEFT, RIGHT, TOP, BOTTOM = 76, 624, 12, 200

_MOST_DOTS = 400
_MOST_TICKS = 6


@dataclass(frozen=True)
class Chart:
    line: str
    """The best time so far, as an SVG path."""
    dots: list[tuple[float, float, float, str]]
    """For each trial shown: its x and y on the chart, its time, and its family."""
    x_ticks: list[Point]
    """For each tick: its position on the chart, and its value."""
    y_ticks: list[Point]
    is_log: bool


def chart(gains: Sequence[Point], end: float, trials: Sequence[tuple[float, float, str]] = ()) -> Chart | None:
    if not gains:
        return None
    values = [gain[1] for gain in gains] + [trial[1] for trial in trials]
    is_log = max(values) > 8 * min(values)
    if is_log:
        decades = range(floor(log10(min(values))), ceil(log10(max(values))) + 1)
        ys = [10.0**power for power in decades]
    else:
        ys = _ticks(max(values))
    xs, scale = _ticks(max(end, 1.0)), log10 if is_log else float

    def x_of(at: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * at / xs[-1], 1)

    def y_of(seconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (scale(seconds) - scale(ys[0])) / (scale(ys[-1]) - scale(ys[0])), 1)

    steps = "".join(f"H{x_of(at)}V{y_of(seconds)}" for at, seconds in gains[1:])
    line = f"M{x_of(gains[0][0])} {y_of(gains[0][1])}{steps}H{max(x_of(end), x_of(gains[-1][0]) + 3)}"
    dots = [(x_of(at), y_of(t), t, family) for at, t, family in trials[:: ceil(len(trials) / _MOST_DOTS) or 1]]
    y_ticks = [(y_of(y), y) for y in ys[:: ceil(len(ys) / (_MOST_TICKS + 1))]]
    return Chart(line, dots, [(x_of(tick), tick) for tick in xs], y_ticks, is_log)


def _ticks(most: float) -> list[float]:
    """Round numbers from zero to `most` or just above."""
    unit = 10.0 ** floor(log10(most / _MOST_TICKS))
    step = next(step * unit for step in (1, 2, 5, 10, 20) if step * unit * _MOST_TICKS >= most)
    return [i * step for i in range(ceil(most / step) + 1)]
