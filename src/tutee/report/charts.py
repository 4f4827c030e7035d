"""The geometry of a chart. Places are percentages, so that a chart fills any width and its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

Point = tuple[float, float]
MAX_GAPS = 5
MIN_SHARE = 0.01
"""An axis of percentages is widened below this span, so that one row more or less does not fill the chart."""


@dataclass(frozen=True)
class Series:
    """A line and some dots in one style, which is a class in page.css."""

    style: str
    name: str = ""
    """For the legend."""
    line: Sequence[Point] = ()
    dots: Sequence[Point] = ()
    radii: Sequence[float] = ()
    label: str = ""
    """Written above the line, in a chart with a row for each series."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()
    title: str = ""
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return round(100 * (self.scale(value) - low) / (high - low), 2)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    """In percent from the top left corner."""


def chart(title: str, x: Axis, y: Axis, series: Iterable[Series]) -> Chart:
    def placed(points: Sequence[Point]) -> list[Point]:
        return [(x.place(a), round(100 - y.place(b), 2)) for a, b in points if math.isfinite(a + b)]

    return Chart(title, x, y, [replace(s, line=placed(s.line), dots=placed(s.dots)) for s in series])


def axis(values: Iterable[float], title: str = "", *, percent: bool = False, whole: bool = False) -> Axis:
    """A linear axis from one round tick to another. `whole` keeps the ticks to whole numbers."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    if percent and 0 <= low <= high <= 1 and high - low < MIN_SHARE:
        low, high = max(0, low - MIN_SHARE / 2), min(1, high + MIN_SHARE / 2)
    elif math.isclose(low, high, rel_tol=1e-3):
        low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / MAX_GAPS))
    for multiple in (1, 2, 5, 10, 20):
        step = max(multiple * power, 1) if whole else multiple * power
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if last - first <= MAX_GAPS:
            break
    ticks = [(index * step, _tick(index * step, percent)) for index in range(first, last + 1)]
    return Axis(first * step, last * step, ticks, title)


def loss_axis(values: Sequence[float]) -> Axis:
    """Logarithmic where the first steps would flatten the rest."""
    low, high = min(values), max(values)
    if not 0 < 30 * low < high < math.inf:
        return axis(values)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(last, first - 1, -math.ceil((last - first) / MAX_GAPS))
    ticks = [(10.0**power, _tick(10.0**power)) for power in powers]
    return Axis(10.0**first, 10.0**last, ticks, "log scale", math.log10)


def _tick(value: float, percent: bool = False) -> str:
    if percent:
        return f"{100 * value:g}%"
    for size, mark in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{mark}"
    return f"{value:g}"
