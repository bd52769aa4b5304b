"""Workbooks, which give what the same table gives as CSV."""

import datetime
import struct
import zipfile

import openpyxl
import pytest
from layouts import CLASSES, image, loose, table

from capsulate.data import scan
from capsulate.errors import CapsulateError
from capsulate.options.data import Reading

HEADER = ["image", "label", "patient"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def open_document(path, rows):
    """Rows are lists of (text, how often the cell repeats), each with how often the row repeats."""
    cell = '<table:table-cell table:number-columns-repeated="{1}" office:value-type="string"><text:p>{0}</text:p>'
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{count}">'
        + "".join(cell.format(*pair) + "</table:table-cell>" for pair in cells)
        + '<table:table-cell table:number-columns-repeated="16000"/></table:table-row>'
        for cells, count in [*rows, ([], 1_000_000)]
    )
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<office:spreadsheet><table:table table:name="a">{body}</table:table>')
    return path


def result(manifest):
    columns = {heading.strip().lower(): cells for heading, cells in manifest.columns.items()}
    return manifest.names, manifest.labels, manifest.splits, columns["patient"]


@pytest.fixture
def rows(root):
    return [[f"img/{name}.png", CLASSES[kind], int(name) // 2] for name, kind in loose(root / "img", 3)]


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows,
        lambda rows: [["Survey of June"], [], ["Made by", "Ann"], *rows],
        lambda rows: [[heading.upper() for heading in rows[0]], *rows[1:]],
        lambda rows: [row for pair in zip(rows, [[None] * 3] * len(rows), strict=True) for row in pair],
        lambda rows: [[None, None, *row] for row in rows],
        lambda rows: [[f" {cell} " for cell in row] for row in rows],
        lambda rows: [row[::-1] for row in rows],
        lambda rows: [*rows[:4], rows[0], *rows[4:]],
        lambda rows: [rows[0], *rows[:0:-1]],
    ],
    ids=["plain", "title", "capitals", "empty rows", "indented", "spaces", "columns", "header again", "order"],
)
def test_a_table_saved_in_other_ways_gives_one_result_as_text_and_as_a_workbook(root, rows, change):
    names, labels, patients = map(list, zip(*rows, strict=True))
    changed = change([HEADER, *rows])
    files = [table(root / f"{number}.csv", changed, separator) for number, separator in enumerate(",;\t|")]
    for file in [*files, workbook(root / "t.XLSX", labels=changed)]:
        assert result(scan(file)) == (names, labels, ["train"] * 9, list(map(str, patients)))


def test_an_open_document_is_read_despite_its_empty_million_rows(root, rows):
    file = open_document(root / "t.ods", [([(cell, 1) for cell in row], 1) for row in [HEADER, *rows]])
    assert result(scan(file)) == result(scan(table(root / "t.csv", [HEADER, *rows])))


def test_numbers_dates_errors_merged_cells_and_remarks(root):
    loose(root / "scans", 2, "{:03}.png", first=1)
    day = datetime.date(2024, 3, 1)
    rows = [[1, 7.0, day], [2, None, day], [3, None, day, "blurred"], [4, 8, day], [5, "#N/A", day], [6, 8, day]]
    book = openpyxl.load_workbook(workbook(root / "t.xlsx", labels=[["image", "label", "day"], *rows]))
    book.active.merge_cells("B2:B4")
    book.save(root / "t.xlsx")
    manifest = scan(root / "t.xlsx")
    assert manifest.labels == ["7", "7", "7", "8", None, "8"]
    assert (manifest.names[0], manifest.columns["day"][0]) == ("scans/001.png", "2024-03-01")
    assert manifest.skipped[0].reason == "line 6 gives no label"


def test_sheets_may_be_splits_and_others_are_passed_over(root, rows):
    notes = [["Labelled in June"], ["code", "meaning"], [1, "fern"]]
    file = workbook(root / "t.xlsx", Notes=notes, Train=[HEADER, *rows[:6]], Empty=[], Test=[HEADER, *rows[6:]])
    assert scan(file).splits == ["train"] * 6 + ["test"] * 3
    with pytest.raises(CapsulateError, match=r"sheet June and .*sheet July label the train images"):
        scan(workbook(root / "t.xlsx", June=[HEADER, *rows[:6]], July=[HEADER, *rows[6:]]))


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_labels_that_cut_across_site_folders_are_the_classes(root, suffix, splits):
    names = [f"{split}{site}/{number}.png" for split in splits for site in ("north", "south") for number in range(6)]
    for name in names:
        image(root / name, 0)
    rows = [["image", "diagnosis"], *([name, CLASSES[number % 3]] for number, name in enumerate(names[:-1]))]
    workbook(root / "june.xlsx", labels=rows) if suffix == "xlsx" else table(root / "june.csv", rows)
    (root / "~$june.xlsx").write_bytes(b"held by Excel")
    manifest = scan(root)
    assert (manifest.classes, list(manifest.tables)) == (CLASSES, [f"june.{suffix}"])
    assert dict(zip(manifest.names, manifest.labels, strict=True)) == dict(rows[1:]) | {names[-1]: None}
    assert manifest.splits == [split.strip("/") or "train" for split in splits for _ in range(12)]
    assert scan(root, Reading(read_as_format=2)).classes == ("north", "south")


def test_a_workbook_yields_to_the_text_that_was_saved_from_it(root, rows):
    workbook(root / "labels.xlsx", labels=[HEADER, *rows])
    assert list(scan(root).tables) == ["labels.xlsx"]
    table(root / "labels.csv", [HEADER, *rows])
    assert list(scan(root).tables) == ["labels.csv"]


def bomb(path, understated):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("xl/worksheets/sheet1.xml", bytes(101_000_000))
    if understated:
        path.write_bytes(path.read_bytes().replace(struct.pack("<I", 101_000_000), struct.pack("<I", 100)))
    return path


def far_cell(path):
    book = openpyxl.load_workbook(workbook(path, labels=[HEADER]))
    book.active["CA1000000"] = "stray"
    book.save(path)
    return path


def one_long_text(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 30_000}</t></si></sst>")
        file.writestr("xl/worksheets/sheet1.xml", '<row><c t="s"><v>0</v></c></row>' * 4000)
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda root: bomb(root / "t.xlsx", understated=False),
        lambda root: bomb(root / "t.xlsx", understated=True),
        lambda root: far_cell(root / "t.xlsx"),
        lambda root: one_long_text(root / "t.xlsx"),
        lambda root: open_document(root / "t.ods", [([("a", 90)], 1_000_000)]),
    ],
    ids=["compressed", "understated", "far cell", "long text", "repeats"],
)
def test_a_huge_workbook_is_refused_before_it_is_opened(root, make, monkeypatch):
    monkeypatch.delattr("python_calamine.CalamineWorkbook")
    with pytest.raises(CapsulateError, match="over the limit for a workbook, of 100 MB unpacked and 10,000,000 cells"):
        scan(make(root))


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_damaged_workbook_gets_one_message(root, rows, suffix):
    whole = workbook(root / "whole.xlsx", labels=[HEADER, *rows]).read_bytes()
    for content in b"", b"path,label\n", whole[: len(whole) // 2], whole[:300] + bytes(900) + whole[1200:]:
        (root / f"t.{suffix}").write_bytes(content)
        with pytest.raises(CapsulateError, match="as a workbook"):
            scan(root / f"t.{suffix}")
