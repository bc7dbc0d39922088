"""What the measured products show: the ladder, the roofline, and the effects of precision and batch size."""

from __future__ import annotations

import dataclasses

import numpy as np

from matloom.bench import tables as text
from matloom.bench.results import Results, Roof, Row
from matloom.planner.hardware import find_device
from matloom.report import charts
from matloom.report.charts import Axis, Bar, Key, Point, Series
from matloom.report.section import MOST_ROWS, Findings, charted_rows, strength, workers

_MOST_BARS = 24
_COMPARED_DEVICES = ("H100 SXM", "RTX 4090")
_INTENSITIES = (0.2, 2000.0)  # the roofline's span, in operations per byte
_SHORTEST_KERNEL = 20e-6  # a shorter call measures the interpreter
_WORKERS: text.Column = ("on", workers)


def _speed(flops_per_s: float) -> str:
    return f"{text.figure(flops_per_s / 1e9)} GFLOP/s"


def _percent(share: float | None) -> str:
    if share is None:
        return ""
    return f"{np.format_float_positional(100 * share, precision=2, fractional=False, trim='-')}%"


def _format_name(row: Row) -> str:
    return row.dtype.replace("float8_e4m3fn", "float8")


def ladder(results: Results) -> Findings | None:
    rows = [row for row in charted_rows(results, "ladder") if row.flops][:_MOST_BARS]
    if not rows:
        return None
    first, best = rows[0], max(rows, key=lambda row: row.flops_per_s)

    def speedup(row: Row) -> str:
        return text.times(row.flops_per_s / first.flops_per_s)

    def kind(row: Row) -> Key:
        if row.device != "cpu":
            return Key("GPU", "3")
        return Key("one thread", "1") if row.threads == 1 else Key(workers(row), "2")

    sentence = f"The “{first.label}” rung takes {text.duration(first.seconds)}."
    if best is not first:
        sentence += (
            f" The fastest, “{best.label}”, takes {text.duration(best.seconds)}: {speedup(best)} the speed."
        )
    alone = [row for row in rows[1:] if (row.device, row.threads, row.dtype) == ("cpu", 1, first.dtype)]
    if alone and first.threads == 1 and best not in alone:
        sentence += (
            f" {speedup(max(alone, key=lambda row: row.flops_per_s))} comes before any second core is used."
        )
    bars = [
        Bar(
            row.label,
            row.flops_per_s,
            f"{text.figure(row.flops_per_s / 1e9)} ({speedup(row)})",
            kind(row).tone,
        )
        for row in rows
    ]
    legend = list(dict.fromkeys(map(kind, rows)))
    columns: list[text.Column] = [
        ("rung", lambda row: row.label),
        ("adds", lambda row: str(row.details["idea"])),
        *(_WORKERS, text.TIME, text.GFLOPS, ("speed-up", speedup), text.SHARE),
    ]
    table = dataclasses.replace(text.tabulate(rows, columns), text_columns=3)
    return Findings(
        sentence, [charts.bar_chart("GFLOP/s, and speed-up over the first rung", bars, "full", legend)], table
    )


def _roof_series(name: str, peak: float, bandwidth: float, tone: str, measured: bool) -> Series:
    low, high = _INTENSITIES
    corners = (low, min(max(peak / bandwidth, low), high), high)
    points = [Point(x, min(peak, x * bandwidth) / 1e9) for x in corners]
    return Series(name, points, tone, "line" if measured else "dashed")


def roofline(results: Results) -> Findings | None:
    # For each device, the roof with the most threads.
    widest = {
        roof.device: roof for roof in sorted(results.limits, key=lambda roof: roof.threads) if roof.peaks
    }
    if not widest:
        return None
    roofs, lines = [], []
    for roof in list(widest.values())[:3]:
        for index, name in enumerate(_drawn_precisions(roof)):
            peak, title = roof.peaks[name], f"this {_owner(roof)}, {name}"
            # The CPU's roofs take the colours of the kernels under them.
            tone = "67"[index] if roof.device != "cpu" else "2" if "int" in name else "13"[index]
            roofs.append(_roof_series(f"{title} (measured)", peak, roof.bandwidth, tone, True))
            lines.append(_roof_line(title, "measured", peak, roof.bandwidth))
    devices = [dataclasses.replace(find_device(name)[0], name=name) for name in _COMPARED_DEVICES]
    for device, tone in zip(devices, "45", strict=True):
        title, peak = f"{device.name}, bfloat16", device.peak("bfloat16")
        roofs.append(_roof_series(f"{title} (data sheet)", peak, device.bandwidth, tone, False))
        lines.append(_roof_line(title, "data sheet", peak, device.bandwidth))

    kernels = [
        row
        for row in results.rows
        if row.suite in ("matmul", "linear", "ladder")
        and row.bound
        and row.seconds > _SHORTEST_KERNEL
        and row.flops
        and row.bytes
        and row.device in widest
        and row.threads == widest[row.device].threads
    ]
    kernels = kernels[:: -(-len(kernels) // MOST_ROWS) or 1]
    dots = [
        Series(
            f"{name} kernels (measured)",
            [_kernel_point(row) for row in kernels if ("int" in row.dtype) == whole],
            tone,
            "dots",
        )
        for name, whole, tone in (("float", False, "1"), ("integer", True, "2"))
    ]
    lines += [
        [
            row.label,
            "measured",
            text.figure(row.flops_per_s / 1e9),
            text.figure(row.bytes_per_s / 1e9),
            text.figure(row.flops / row.bytes),
        ]
        for row in kernels
    ]
    own = widest.get("cpu") or next(iter(widest.values()))
    precision = _drawn_precisions(own)[0]
    peak, rival = own.peaks[precision], devices[0]
    sentence = (
        f"This {_owner(own)} peaks at {_speed(peak)} in {precision} "
        f"and reads {text.figure(own.bandwidth / 1e9)} GB/s, "
        f"so a kernel must do {text.figure(peak / own.bandwidth)} operations on each byte to keep it busy. "
        f"By its data sheet, one {rival.name} has {text.times(rival.peak('bfloat16') / peak)} that "
        f"arithmetic in bfloat16, and {text.times(rival.bandwidth / own.bandwidth)} that bandwidth."
    )
    x = Axis("operations for each byte moved", log=True, ticks=(1, 10, 100, 1000))
    figure = charts.xy_chart(
        "Speed", [*reversed(roofs), *dots], x, Axis("in GFLOP/s", log=True), "full", tall=True
    )
    headers = ["limit or kernel", "source", "GFLOP/s", "GB/s", "operations per byte"]
    return Findings(sentence, [figure], text.Table("", headers, lines, text_columns=2))


def _owner(roof: Roof) -> str:
    return "machine" if roof.device == "cpu" else "machine’s GPU"


def _drawn_precisions(roof: Roof) -> list[str]:
    """float32, and the fastest precision if that is another."""
    fastest = max(roof.peaks, key=roof.peaks.__getitem__)
    return list(dict.fromkeys(name for name in ("float32", fastest) if name in roof.peaks))


def _roof_line(title: str, source: str, peak: float, bandwidth: float) -> list[str]:
    return [title, source, *map(text.figure, (peak / 1e9, bandwidth / 1e9, peak / bandwidth))]


def _kernel_point(row: Row) -> Point:
    return Point(row.flops / row.bytes, row.flops_per_s / 1e9, f"{row.label}: {_speed(row.flops_per_s)}")


def _one_layer(results: Results) -> list[Row]:
    """The `linear` rows of the largest layer, on the strongest hardware that ran it."""
    rows = charted_rows(results, "linear", "batch", "weight_bytes")
    rows = [row for row in rows if row.details["input_format"] == "auto"] or rows
    if not rows:
        return []
    chosen = max(rows, key=lambda row: (row.flops / row.number("batch"), strength(row)))
    same = (chosen.details["layer"], chosen.device, chosen.threads)
    return [row for row in rows if (row.details["layer"], row.device, row.threads) == same][:MOST_ROWS]


def _layer_name(row: Row) -> str:
    return f"a {str(row.details['layer']).replace('x', '→')} layer"


_FORMAT: text.Column = ("format", _format_name)


def precision(results: Results) -> Findings | None:
    layer = _one_layer(results)
    if not layer:
        return None
    batch = min(row.number("batch") for row in layer)
    rows = [row for row in layer if row.number("batch") == batch][:_MOST_BARS]
    widest = max(rows, key=lambda row: row.number("weight_bytes"))
    narrowest = min(rows, key=lambda row: row.number("weight_bytes"))

    def speed(row: Row) -> str:
        return text.times(widest.seconds / row.seconds)

    def size(row: Row) -> str:
        return text.size(row.number("weight_bytes"))

    sentence = f"On {_layer_name(widest)} at batch {batch:g}, "
    sentence += f"{_format_name(narrowest)} weights take {size(narrowest)}"
    if narrowest is not widest:
        sentence += (
            f" against {_format_name(widest)}’s {size(widest)}, and run at {speed(narrowest)} its speed"
        )
    if narrowest.error is not None:
        sentence += f", with an error of {_percent(narrowest.error)}"
    panels = {
        f"Speed over {_format_name(widest)}": [(1 / row.seconds, speed(row)) for row in rows],
        "Size of the weights": [(row.number("weight_bytes"), size(row)) for row in rows],
        "Error of the result": [(row.error or 0, _percent(row.error)) for row in rows],
    }
    figures = [
        charts.bar_chart(
            title,
            [Bar(_format_name(row), *values[index], charts.tone(index)) for index, row in enumerate(rows)],
            "third",
        )
        for title, values in panels.items()
    ]
    columns = [
        _FORMAT,
        _WORKERS,
        text.TIME,
        ("speed", speed),
        text.BANDWIDTH,
        text.SHARE,
        ("weights", size),
        text.ERROR,
    ]
    return Findings(f"{sentence}.", figures, text.tabulate(rows, [*columns, *text.peer_columns(rows)[:4]]))


def batch(results: Results) -> Findings | None:
    rows = _one_layer(results)
    formats: dict[str, list[Row]] = {_format_name(row): [] for row in rows}
    for row in sorted(rows, key=lambda row: row.number("batch")):
        formats[_format_name(row)].append(row)
    longest = max(formats.values(), key=len, default=[])
    if len({row.number("batch") for row in longest}) < 2:
        return None

    def rate(row: Row) -> float:
        return row.number("batch") / row.seconds

    small, large = longest[0], longest[-1]
    sentence = (
        f"On {_layer_name(small)} in {_format_name(small)}, going from batch {small.number('batch'):g} to "
        f"{large.number('batch'):g} gives {text.times(rate(large) / rate(small))} the throughput, and each "
        f"answer takes {text.times(large.seconds / small.seconds)} as long."
    )
    turn = next((row for row in longest if row.bound == "compute"), None)
    if turn and small.bound == "bandwidth":
        sentence += f" By batch {turn.number('batch'):g}, arithmetic has replaced memory as the limit."
    x = Axis("batch size", log=True, ticks=[row.number("batch") for row in rows])
    figures = []
    for title, unit, value in (
        ("Throughput", "in rows a second", rate),
        ("Latency", "in ms", lambda row: row.seconds * 1e3),
    ):
        series = [
            Series(
                name,
                [
                    Point(row.number("batch"), value(row), f"{row.label}: {text.figure(value(row))}")
                    for row in own
                ],
                charts.tone(index),
            )
            for index, (name, own) in enumerate(formats.items())
        ]
        figures.append(charts.xy_chart(title, series, x, Axis(unit, log=True), "half"))
    columns: list[text.Column] = [
        _FORMAT,
        ("batch", lambda row: f"{row.number('batch'):g}"),
        ("rows/s", lambda row: text.figure(rate(row))),
        *(text.TIME, text.GFLOPS, text.BANDWIDTH, text.SHARE),
    ]
    return Findings(sentence, figures, text.tabulate(rows, columns))
