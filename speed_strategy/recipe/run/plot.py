"""Loss and throughput against the step, as SVG."""

import html
import math
import re
from collections.abc import Mapping
from statistics import fmean

from speed_strategy.recipe.text import printable

Points = list[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 760, 540, 76, 730
_MOST_POINTS = 650
_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#555"


def draw(title: str, rows: Mapping[int, Mapping[str, float]], max_steps: int) -> str:
    # The user's own module names its metrics as it likes.
    held_out = next((name for row in rows.values() for name in row if re.fullmatch("val.*loss", name, re.I)), "")
    loss, validation, speed = (_points(rows, name) for name in ("loss", held_out, "tokens_per_second"))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 26, title, 'font-size="16" font-weight="bold"'),
    ]
    upper = _Panel(66, 310, max_steps, [value for _, value in loss + validation])
    parts += [*upper.frame("Loss"), upper.line(loss, _BLUE), *upper.dots(validation, _ORANGE)]
    if validation:
        parts.append(_text(_RIGHT - 96, 56, "\u2014 training", f'text-anchor="end" fill="{_BLUE}"'))
        parts.append(_text(_RIGHT, 56, "\u25cf validation", f'text-anchor="end" fill="{_ORANGE}"'))
    lower = _Panel(366, 494, max_steps, [0, *(value for _, value in speed)])
    parts += [*lower.frame("Tokens a second"), lower.line(speed, _BLUE)]
    parts.append(_text((_LEFT + _RIGHT) / 2, 530, "Step", 'text-anchor="middle"'))
    return "\n".join([*parts, "</svg>", ""])


def _points(rows: Mapping[int, Mapping[str, float]], name: str) -> Points:
    """With more than there are pixels for, each is the mean of some neighbours."""
    points = [(step, row[name]) for step, row in rows.items() if math.isfinite(row.get(name, math.nan))]
    size = max(math.ceil(len(points) / _MOST_POINTS), 1)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


class _Panel:
    def __init__(self, top: int, bottom: int, max_steps: int, values: list[float]) -> None:
        self._top, self._bottom, self._max_steps = top, bottom, max_steps
        low, high = min(values, default=0), max(values, default=1)
        spacing = _spacing(max(high - low, abs(high) / 1000) or 1, (bottom - top) // 40)
        first = math.floor(low / spacing)
        self._ticks = [index * spacing for index in range(first, max(math.ceil(high / spacing), first + 1) + 1)]

    def frame(self, label: str) -> list[str]:
        parts = [_text(_LEFT, self._top - 10, label, 'font-weight="bold"')]
        for tick in self._ticks:
            parts.append(f'<path d="M{_LEFT} {self._y(tick):.1f}H{_RIGHT}" stroke="#ddd"/>')
            parts.append(_text(_LEFT - 8, self._y(tick) + 4, f"{tick:,.8g}", f'text-anchor="end" fill="{_GREY}"'))
        for step in range(0, self._max_steps + 1, max(int(_spacing(self._max_steps, 8)), 1)):
            parts.append(f'<path d="M{self._x(step):.1f} {self._bottom}v4" stroke="{_GREY}"/>')
            parts.append(_text(self._x(step), self._bottom + 18, f"{step:,}", f'text-anchor="middle" fill="{_GREY}"'))
        return parts

    def line(self, points: Points, colour: str) -> str:
        # A single point shows only as a line to itself.
        places = " ".join(f"{self._x(step):.1f},{self._y(value):.1f}" for step, value in points + points[-1:])
        return f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>'

    def dots(self, points: Points, colour: str) -> list[str]:
        return [f'<circle cx="{self._x(x):.1f}" cy="{self._y(y):.1f}" r="3.5" fill="{colour}"/>' for x, y in points]

    def _x(self, step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / self._max_steps

    def _y(self, value: float) -> float:
        return self._bottom - (self._bottom - self._top) * (value - self._ticks[0]) / (self._ticks[-1] - self._ticks[0])


def _spacing(span: float, most_ticks: int) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(span / most_ticks))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * most_ticks >= span)


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{html.escape(printable(text, "utf-8"))}</text>'
