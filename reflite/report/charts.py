"""The geometry of the page's charts. Nodes share a column where there are many, and the worst of them is drawn."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reflite.report.sheet import Chart, Measure

WIDTH, LEFT, RIGHT = 1000, 56, 8
TOP, BOTTOM = 10, 130
_MOST_COLUMNS, _MOST_DECADES = 310, 12


class Bar(NamedTuple):
    x: float
    width: float
    y: float
    node: int
    kind: str
    tip: str


class Drawing(NamedTuple):
    chart: Chart
    bars: list[Bar]
    dots: str
    levels: list[tuple[float, str]]
    limit: tuple[float, str] | None


class Axis:
    """Node numbers from left to right."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.per_column = max(-(-count // _MOST_COLUMNS), 1)
        self.width = (WIDTH - LEFT - RIGHT) / max(-(-count // self.per_column), 1)

    def left(self, node: int) -> float:
        return round(LEFT + node // self.per_column * self.width, 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        step = next(m * 10**e for e in range(10) for m in (1, 2, 5) if m * 10**e * 16 >= self.count)
        return [(self.left(node) + self.width / 2, f"{node:,}") for node in range(0, self.count, step)]


def draw(chart: Chart, axis: Axis) -> Drawing:
    """On a logarithmic scale, with zero on the floor and infinity at the top."""
    bars, dots = _worst(chart.bars, axis), _worst(chart.dots, axis) if chart.dots else {}
    shown = [*bars.values(), *dots.values(), *(chart.limit[:1] if chart.limit else ())]
    powers = [math.log10(value) for value in shown if 0 < value < math.inf] or [0.0]
    low, high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1 + (math.inf in shown)
    if chart.bars.lower_is_worse:
        high = min(high, max(low + _MOST_DECADES, 1))
    else:
        low = max(low, high - _MOST_DECADES)

    def height(value: float) -> float:
        share = (math.log10(value) - low) / (high - low) if value > 0 else 0
        return round(BOTTOM - (BOTTOM - TOP) * min(max(share, 0), 1), 1)

    thickness = min(axis.width * 0.8, 44)
    drawn = [
        Bar(
            round(axis.left(node) + (axis.width - thickness) / 2, 2),
            round(thickness, 2),
            min(height(value), BOTTOM - (6 if node in chart.bars.bad else 1)),
            node,
            "bad" if node in chart.bars.bad else "",
            f"node {node}: {chart.bars.title} {chart.bars.text(value)}",
        )
        for node, value in bars.items()
    ]
    points = "".join(f"M{axis.left(n) + axis.width / 2:.1f} {height(value)}h0" for n, value in dots.items() if value)
    decades = range(low, high + 1, -(-(high - low) // 6))
    levels = [(height(10.0**power), f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}") for power in decades]
    if math.inf in shown:
        levels = [*(level for level in levels if level[0] > TOP + 12), (TOP, "inf")]
    return Drawing(chart, drawn, points, levels, chart.limit and (height(chart.limit[0]), chart.limit[1]))


def strip(sides: Sequence[str], axis: Axis) -> list[Bar]:
    """Where each node runs. A refusal is never hidden by its neighbours."""
    cells = []
    gap = 2 if axis.width > 12 else -0.3
    for first in range(0, len(sides), axis.per_column):
        column = sides[first : first + axis.per_column]
        side = "refused" if "refused" in column else Counter(column).most_common(1)[0][0]
        node = first + column.index(side)
        cells.append(Bar(axis.left(node), round(axis.width - gap, 2), 0, node, side.lower(), f"node {node}: {side}"))
    return cells


def _worst(measure: Measure, axis: Axis) -> dict[int, float]:
    sign = -1 if measure.lower_is_worse else 1
    ranked = sorted(measure.values, key=lambda node: (node in measure.bad, sign * measure.values[node]))
    columns = {node // axis.per_column: node for node in ranked if not math.isnan(measure.values[node])}
    return {node: measure.values[node] for node in sorted(columns.values())}
