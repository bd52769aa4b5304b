"""The rows of each sheet of a workbook, as Excel or LibreOffice saves it."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

from capsulate.data.readers.sheet import HEAD_ROWS, Grid, cell_text, row_of
from capsulate.data.readers.workbook_size import require_small
from capsulate.errors import CapsulateError

WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".ods"


def workbook_grids(file: Path) -> dict[str, Grid]:
    """Return the rows of each visible sheet, by its name. A formula gives the value that was saved with it."""
    import python_calamine as calamine

    grids = {}
    try:
        require_small(file)
        with calamine.CalamineWorkbook.from_path(file) as workbook:
            for about in workbook.sheets_metadata:
                if about.typ == calamine.SheetTypeEnum.WorkSheet and about.visible == calamine.SheetVisibleEnum.Visible:
                    can_merge = file.suffix.lower() != ".ods"
                    sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=can_merge)
                    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                    if can_merge:
                        _fill_merged_cells(values, sheet.merged_cell_ranges)
                    grids[about.name] = _grid(values, first_column=sheet.start[1] if sheet.start else 0)
    except calamine.PasswordError as error:
        raise CapsulateError(f"{file} has a password. Save a copy without one.") from error
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CapsulateError(f"Cannot read {file} as a workbook: {error}. Save it again, or as CSV.") from error
    return grids


def _fill_merged_cells(values: list[list[Any]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Give a cell that spans several rows, as a label beside all its images does, to each of them."""
    for (top, left), (bottom, _) in ranges:
        for row in values[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = values[top][left]


def _grid(values: list[list[Any]], first_column: int) -> Grid:
    from python_calamine import CellError

    def text(value: object) -> str:
        return value.value if isinstance(value, CellError) else cell_text(value)

    numbered = (row_of(line, list(map(text, row[first_column:]))) for line, row in enumerate(values, 1))
    rows = [row for row in numbered if row is not None]
    return Grid(rows[:HEAD_ROWS], lambda: iter(rows))
