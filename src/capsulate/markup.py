"""A table for a notebook or a paper, with users' text kept as text. The first row is the header."""

import html
from collections.abc import Iterable, Sequence

from capsulate.console import printable

Rows = Sequence[Sequence[object]]

_LATEX = str.maketrans(
    {each: f"\\{each}" for each in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def html_table(rows: Rows, notes: Iterable[str] = ()) -> str:
    def line(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(printable(cell))}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    text = "".join(f"<p>{html.escape(printable(note))}</p>" for note in notes)
    # Jupyter would read what lies between two dollar signs as mathematics.
    table = f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{text}</div>'


def latex_table(rows: Rows, caption: str) -> str:
    """It needs the package booktabs."""
    header, *body = (" & ".join(printable(cell).translate(_LATEX) for cell in row) + r" \\" for row in rows)
    lines = [
        r"\begin{table*}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{printable(caption).translate(_LATEX)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
