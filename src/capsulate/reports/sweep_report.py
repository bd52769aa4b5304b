"""The report of a sweep: its table, and every run's curve."""

from pathlib import Path

import tomli_w

from capsulate.reports.charts import Line, line_chart, line_style
from capsulate.reports.pages import write_page
from capsulate.sweeps.sweep import Sweep
from capsulate.sweeps.table import CONTROLS, Table

Styles = dict[str, tuple[str, str]]


def write_sweep_report(sweep: Sweep) -> Path:
    table, settings = sweep.table, sweep.description["settings"]
    styles = {row.configuration: line_style(index) for index, row in enumerate(table.rows)}
    styles |= zip((name for name in CONTROLS if name in styles), [("#222222", ":"), ("#888888", "--")], strict=False)
    # The first epochs of a run would squeeze the part in which the schedules differ.
    weakest = min((row.accuracy.mean for row in table.rows if not row.diverged), default=0)
    floor = max(0, 1 - 4 * (1 - min(weakest, table.threshold)))
    charts = {
        title: line_chart(
            _lines(table, styles, field), axis, "Validation accuracy", threshold=table.threshold, floor=floor or None
        )
        for title, field, axis in [("By epoch", "epoch", "Epoch"), ("By time", "seconds", "Seconds of training")]
    }
    return write_page(
        sweep.path,
        "sweep.html",
        title=sweep.path.resolve().name,
        data=Path(settings.get("data", "")).name,
        table=table,
        styles=styles,
        charts=charts,
        settings=tomli_w.dumps(settings),
    )


def _lines(table: Table, styles: Styles, field: str) -> list[Line]:
    lines = []
    for run in (outcome for row in table.rows for outcome in row.outcomes if outcome.history):
        points = [(getattr(epoch, field), epoch.val_accuracy or 0) for epoch in run.history]
        crossing = run.crossing(table.threshold)
        lines.append(Line(points, *styles[run.configuration], points[crossing.epoch - 1] if crossing else None))
    return lines
