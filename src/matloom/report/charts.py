"""Charts as inline SVG, drawn by pygal and coloured by the page's style sheet, so that both themes work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pygal
from markupsafe import Markup
from pygal.style import Style

# Text in an SVG scales with it, so each chart is drawn for its place on a desktop and again for a phone.
Span = Literal["third", "half", "full"]
_WIDTHS: dict[Span, int] = {"third": 330, "half": 500, "full": 1020}
_PHONE_WIDTH = 330
_HEIGHT, _TALL = 290, 460
_FONT_SIZE = 12
_CHARACTER_WIDTH = 6.7
_BAR_HEIGHT, _LEAST_BAR_HEIGHT = 30, 18
_DOT_RADIUS = 3.5
_CLEARANCE = 7  # from a point's centre to any label


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""  # shown on hovering
    label: str = ""  # printed beside the point, where there is room


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    tone: str  # a colour of the style sheet: "1" to "8", "ink" or "muted"
    shape: Literal["dots", "line", "dashed", "joined"] = "joined"


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool = False
    ticks: Sequence[float] = ()  # round numbers if empty
    text: Callable[[float], str] | None = None


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    tone: str = "1"


class Key(NamedTuple):
    name: str
    tone: str
    shape: str = "bar"


@dataclass(frozen=True)
class Figure:
    title: str
    span: Span
    desktop: Markup
    phone: Markup
    legend: Sequence[Key] = ()


def tone(index: int) -> str:
    return str(index % 8 + 1)


def bar_chart(
    title: str, bars: Sequence[Bar], span: Span, legend: Sequence[Key] = (), *, fill: bool = False
) -> Figure:
    """With `fill`, the bars thicken to stand as tall as an x-y chart beside them."""

    def draw(width: int) -> Markup:
        height = max(min(_BAR_HEIGHT * len(bars), _TALL), _LEAST_BAR_HEIGHT * len(bars))
        if fill and width != _PHONE_WIDTH:
            height = max(height, min(_HEIGHT, 2 * height))
        room = max(len(bar.text) for bar in bars) * _CHARACTER_WIDTH
        chart = pygal.HorizontalBar(
            _settings(width, height + 8),
            margin_right=round(room) + 8,
            range=(0, max(bar.value for bar in bars) or 1),
            show_y_labels=True,
            show_x_labels=False,
            rounded_bars=3,
        )
        # pygal stacks bars from the bottom up.
        chart.x_labels = [_clipped(bar.label, 19 if width < 400 else 30) for bar in reversed(bars)]
        marks = [(bar, {"class": f"tone-{bar.tone}", "data-text": bar.text}) for bar in reversed(bars)]
        chart.add("", [{"value": bar.value, "node": node} for bar, node in marks])
        return _inline(chart, _label_bars)

    return Figure(title, span, draw(_WIDTHS[span]), draw(_PHONE_WIDTH), legend)


def xy_chart(
    title: str, series: Sequence[Series], x: Axis, y: Axis, span: Span, *, tall: bool = False
) -> Figure:
    def place(axis: Axis, value: float) -> float:
        return math.log10(value) if axis.log else value

    def plottable(point: Point) -> bool:
        return all(math.isfinite(v) and (v > 0 or not axis.log) for axis, v in ((x, point.x), (y, point.y)))

    shown = [(each, points) for each in series if (points := list(filter(plottable, each.points)))]

    def draw(width: int) -> Markup:
        height = _HEIGHT if not tall else _TALL - 80 if width == _PHONE_WIDTH else _TALL
        everything = [point for _, points in shown for point in points]
        x_range, x_ticks = _scale(x, [place(x, point.x) for point in everything], width // 60)
        y_range, y_ticks = _scale(y, [place(y, point.y) for point in everything], height // 42)
        chart = pygal.XY(
            _settings(width, height),
            x_title=x.title,
            xrange=x_range,
            range=y_range,
            x_labels=x_ticks,
            y_labels=y_ticks,
            show_x_guides=True,
            margin_top=10,
            margin_right=16,
        )
        for each, points in shown:
            values = [
                {
                    "value": (place(x, point.x), place(y, point.y)),
                    "node": {"data-tip": _printable(point.tip), "data-label": _clipped(point.label, 32)},
                }
                for point in points
            ]
            chart.add("", values, stroke=each.shape != "dots", dots_size=_DOT_RADIUS)
        return _inline(chart, lambda root: _dress_series(root, [each for each, _ in shown], chart.view.width))

    legend = [Key(each.name, each.tone, each.shape) for each, _ in shown if each.name]
    return Figure(
        f"{title}, {y.title}" if y.title else title, span, draw(_WIDTHS[span]), draw(_PHONE_WIDTH), legend
    )


def short_number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e15 > value >= size and (value >= 1e4 or value % size == 0):
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"


def _scale(axis: Axis, places: list[float], room: int) -> tuple[tuple[float, float], list[dict[str, Any]]]:
    """The range that an axis covers, and at most about `room` ticks on it."""
    low, high = min(places, default=0), max(places, default=1)
    if axis.ticks:
        values = sorted(set(axis.ticks))
    elif axis.log:
        decades = range(math.floor(low), math.ceil(high) + 1)
        steps = (1, 2, 5) if 3 * (high - low) + 1 < room else (1, 3) if 2 * (high - low) + 1 < room else (1,)
        values = [step * 10.0**decade for decade in decades for step in steps]
        low, high = low - 0.12, high + 0.12
    else:
        rough = (high or 1) / (room - 1)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        values = [step * index for index in range(math.ceil((high or 1) / step) + 1)]
        low, high = 0, values[-1]
    margin = 0.5 if high == low else 0
    low, high = low - margin, high + margin
    ticks = [
        {"value": place, "label": (axis.text or short_number)(value)}
        for value in values
        if low <= (place := math.log10(value) if axis.log else value) <= high
    ]
    return (low, high), ticks[:: -(-len(ticks) // room) or 1] or [{"value": low, "label": ""}]


def _settings(width: int, height: int) -> Any:
    style = Style(label_font_size=_FONT_SIZE, major_label_font_size=_FONT_SIZE, title_font_size=_FONT_SIZE)
    return pygal.Config(
        width=width,
        height=height,
        style=style,
        css=[],
        js=[],
        margin=2,
        spacing=6,
        show_legend=False,
        truncate_label=-1,
        no_prefix=True,
        disable_xml_declaration=True,
    )


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text[:100])


def _clipped(text: str, length: int) -> str:
    return _printable(text if len(text) <= length else f"{text[: length - 1]}…")


def _inline(chart: Any, finish: Callable[[Any], None]) -> Markup:
    """The chart without pygal's own styles, scripts and tooltips. Its XML writer escapes all text."""

    def tidy(root: Any) -> Any:
        for parent in list(root.iter()):
            for child in list(parent):
                unused = child.get("class") in ("background", "plot tooltip-overlay")
                if unused or not isinstance(child.tag, str) or child.tag in ("defs", "desc", "title"):
                    parent.remove(child)
        finish(root)
        root.attrib.pop("id", None)
        root.set("aria-hidden", "true")
        return root

    chart.add_xml_filter(tidy)
    return Markup(chart.render(is_unicode=True))


def _add(parent: Any, tag: str, text: str, **attributes: object) -> None:
    child = parent.makeelement(tag, {name.strip("_"): str(value) for name, value in attributes.items()})
    child.text = text
    parent.append(child)


def _label_bars(root: Any) -> None:
    for group in [node for node in root.iter("g") if node.get("class") == "bar"]:
        bar = group[0]
        x, y, width, height = (float(bar.get(name, 0)) for name in ("x", "y", "width", "height"))
        bar.set("width", f"{max(width, 1.5):.1f}")
        baseline = y + height / 2 + _FONT_SIZE / 3
        _add(
            group,
            "text",
            bar.attrib.pop("data-text"),
            x=f"{x + width + 7:.1f}",
            y=f"{baseline:.1f}",
            class_="value",
        )


Box = tuple[float, float, float, float]  # left, top, right, bottom


def _dress_series(root: Any, series: Sequence[Series], width: float) -> None:
    """Give each series its colour and shape, and each point its tooltip and its label."""
    labelled, taken = [], list[Box]()
    for group in [node for node in root.iter("g") if node.get("class", "").startswith("series ")]:
        each = series[int(group.get("class").split()[1].removeprefix("serie-"))]
        group.set("class", f"series tone-{each.tone} {each.shape}")
        for dot in list(group.iter("circle")):
            x, y = float(dot.get("cx")), float(dot.get("cy"))
            tip, label = dot.attrib.pop("data-tip"), dot.attrib.pop("data-label")
            dot.attrib.clear()
            dot.attrib.update(cx=f"{x:.1f}", cy=f"{y:.1f}", r=str(_DOT_RADIUS))
            if tip:
                _add(dot, "title", tip)
                taken.append((x - _CLEARANCE, y - _CLEARANCE, x + _CLEARANCE, y + _CLEARANCE))
            if label:
                labelled.append((group, label, x, y))
    for group, label, x, y in labelled:
        free = functools.partial(_is_free, taken=taken, width=width)
        if box := next(filter(free, _boxes_around(x, y, len(label) * _CHARACTER_WIDTH)), None):
            taken.append(box)
            # Text is anchored at the end nearest its point, since its true length is not known.
            left, _, right, bottom = box
            anchor, start = ("start", left) if left > x else ("end", right) if right < x else ("middle", x)
            _add(group, "text", label, x=f"{start:.1f}", y=f"{bottom - 2:.1f}", class_=f"name {anchor}")


def _boxes_around(x: float, y: float, length: float) -> Iterable[Box]:
    gap = _CLEARANCE + 0.1
    above, below, level = y - _FONT_SIZE - gap, y + gap, y - _FONT_SIZE / 2
    right, left, centred = x + gap, x - gap - length, x - length / 2
    for start, top in (
        (right, level),
        (centred, above),
        (left, level),
        (centred, below),
    ):
        yield start, top, start + length, top + _FONT_SIZE


def _is_free(box: Box, taken: Sequence[Box], width: float) -> bool:
    left, top, right, bottom = box
    overlaps = (
        left < other[2] and other[0] < right and top < other[3] and other[1] < bottom for other in taken
    )
    return left >= 0 and top >= -10 and right <= width + 14 and not any(overlaps)
