"""Filling a report's template. Everything that goes in is escaped."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from capsulate import console
from capsulate.evaluation import palette
from capsulate.files import write_atomically
from capsulate.markup import Rows, html_table

REPORT_FILE = "report.html"


def write_page(folder: Path, template: str, **values: object) -> Path:
    """Write the folder's report from a template, and return its path."""
    environment = Environment(
        loader=PackageLoader("capsulate.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["palette"] = palette
    environment.filters.update(percent=_percent, count="{:,}".format, duration=console.duration, table=_table)
    write_atomically(folder / REPORT_FILE, environment.get_template(template).render(values))
    return folder / REPORT_FILE


def _percent(share: float | None, decimals: int = 1) -> str:
    return "none" if share is None else f"{share:.{decimals}%}"


def _table(rows: Rows, highlight: str | None = None) -> Markup:
    return Markup(html_table(rows, highlight=highlight))  # It has escaped every cell.
