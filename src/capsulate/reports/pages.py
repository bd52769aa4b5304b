"""Filling a report's template. Everything that goes in is escaped."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from capsulate import console
from capsulate.files import write_atomically

REPORT_FILE = "report.html"


def write_page(folder: Path, template: str, **values: object) -> Path:
    loader = PackageLoader("capsulate.reports")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters["percent"] = lambda share, digits=1: "none" if share is None else f"{share:.{digits}%}"
    pages.filters["count"] = "{:,}".format
    pages.filters["duration"] = console.duration
    write_atomically(folder / REPORT_FILE, pages.get_template(template).render(values))
    return folder / REPORT_FILE
