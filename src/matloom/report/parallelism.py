"""What can be shared out: an LSTM against attention, and training over several ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from matloom.bench import tables as text
from matloom.bench.results import Results, Row
from matloom.report import charts
from matloom.report.charts import Axis, Bar, Point, Series
from matloom.report.section import MOST_ROWS, Findings, charted_rows, strength, workers

_TASK_TITLES = {"forward": "Forward pass", "training": "Training step"}
_MOST_BARS = 16


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _word(name: str) -> text.Column:
    return name, lambda row: str(row.details[name])


def _count(name: str) -> text.Column:
    return name.replace("_", " "), lambda row: f"{row.number(name):,.0f}"


def sequence(results: Results) -> Findings | None:
    rows = charted_rows(results, "sequence", "tokens", "tokens_per_s")[:MOST_ROWS]
    if not rows:
        return None
    rows.sort(key=lambda row: (row.number("tokens"), strength(row)))
    tasks = _grouped(rows, lambda row: str(row.details["task"]))
    layers = sorted({str(row.details["layer"]) for row in rows}, key=str.lower)
    weakest, strongest = min(map(strength, rows)), max(map(strength, rows))
    figures = []
    for task, own in list(tasks.items())[:2]:
        ends = (row for row in own if strength(row) in (weakest, strongest))
        series = [
            Series(
                name,
                [Point(row.number("tokens"), row.number("tokens_per_s"), row.label) for row in line],
                charts.tone(layers.index(str(line[0].details["layer"]))),
                "joined" if strength(line[0]) == strongest else "dashed",
            )
            for name, line in sorted(
                _grouped(ends, lambda row: f"{row.details['layer']}, {workers(row)}").items()
            )
        ]
        x = Axis("tokens in the sequence", log=True, ticks=[row.number("tokens") for row in own])
        title = _TASK_TITLES.get(task, task)
        figures.append(charts.xy_chart(title, series, x, Axis("in tokens a second"), "half"))
    columns: list[text.Column] = [
        *(_word("layer"), _word("task"), ("on", workers), _count("tokens")),
        ("tokens/s", lambda row: text.figure(row.number("tokens_per_s"))),
        *(text.SHARE, _count("serial_steps")),
    ]
    table = dataclasses.replace(text.tabulate(rows, columns), text_columns=3)
    return Findings(_sequence_sentence(tasks.get("forward") or rows), figures, table)


def _sequence_sentence(rows: list[Row]) -> str:
    tokens = rows[-1].number("tokens")
    longest = (row for row in rows if row.number("tokens") == tokens)
    clauses = []
    for layer, own in list(_grouped(longest, lambda row: str(row.details["layer"])).items())[:2]:
        weakest, strongest = own[0], own[-1]
        clause = (
            f"{layer} needs {text.plural(strongest.number('serial_steps'), 'serial step')} and does "
            f"{text.figure(strongest.number('tokens_per_s'))} tokens a second on {workers(strongest)}"
        )
        if strength(weakest) != strength(strongest):
            gain = strongest.number("tokens_per_s") / weakest.number("tokens_per_s")
            clause += f", {text.times(gain)} its speed on {workers(weakest)}"
        clauses.append(clause)
    return f"At {tokens:,.0f} tokens, {'; '.join(clauses)}."


def scaling(results: Results) -> Findings | None:
    rows = charted_rows(results, "scaling", "ranks")[:MOST_ROWS]
    if not rows:
        return None
    rows.sort(key=lambda row: row.number("ranks"))
    strategies = _grouped(rows, lambda row: str(row.details["strategy"]))
    most = rows[-1].number("ranks")

    def speedup(row: Row) -> str:
        return text.times(row.number("speedup"))

    def share(row: Row) -> str:
        return f"{row.number('communication_share'):.0%}"

    series, bars = [], []
    for index, (name, own) in enumerate(strategies.items()):
        points = [Point(row.number("ranks"), row.number("speedup"), f"{name}: {speedup(row)}") for row in own]
        # One rank's speed-up is 1 by definition.
        series.append(Series(name, [Point(1, 1)] * (points[0].x > 1) + points, charts.tone(index)))
        if own[-1].number("ranks") == most:
            bars.append(Bar(name, own[-1].number("communication_share"), share(own[-1]), charts.tone(index)))
    series.append(Series("ideal", [Point(1, 1), Point(most, most)], "muted", "dashed"))
    x = Axis("ranks", ticks=[1, *(row.number("ranks") for row in rows)])
    figures = [
        charts.xy_chart("Speed-up over one rank", series, x, Axis("", text="{:g}×".format), "half"),
        charts.bar_chart(
            f"Time spent communicating, on {text.plural(most, 'rank')}", bars[:_MOST_BARS], "half", fill=True
        ),
    ]
    ranked = sorted(
        (row for row in rows if row.number("ranks") == most), key=lambda row: row.number("speedup")
    )
    best, worst = ranked[-1], ranked[0]
    sentence = (
        f"On {text.plural(most, 'rank')}, the {best.details['strategy']} strategy runs at "
        f"{speedup(best)} the speed of one, and spends {share(best)} of a step communicating."
    )
    if worst is not best:
        sentence += (
            f" The slowest, {worst.details['strategy']}, reaches {speedup(worst)} and spends {share(worst)}."
        )
    columns = [_word("strategy"), _count("ranks"), text.TIME, ("speed-up", speedup), ("communicating", share)]
    return Findings(sentence, figures, text.tabulate(rows, columns))
