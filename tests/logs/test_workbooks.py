"""Workbooks as people save them."""

import struct
import zipfile
from datetime import date, datetime, time, timedelta

import pytest

from rbtool import InputError
from tests.logs.support import Read, csv, workbook

HEADER = ["Timestamp", "Obs", "Act", "Done"]
ROWS = [
    [datetime(2025, 3, 1, 23, 50), 71.5, "low", False],
    [datetime(2025, 3, 1, 23, 55), 1.234, "high", False],
    [datetime(2025, 3, 2), 1e-7, "low", False],
    [datetime(2025, 3, 2, 0, 5), 1200, "low", True],
]
NOTES = [["Plant", "North"], ["Date", date(2025, 3, 2)], ["Rows", 4]]
DOCUMENT = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
AS_TEXT = (
    "Timestamp,Obs,Act,Done / 2025-03-01 23:50,71.5,low,0 / 2025-03-01 23:55,1.234,high,0 / "
    "2025-03-02 00:00,1e-7,low,0 / 2025-03-02 00:05,1200,low,1"
)


def changed(row, column, cell):
    rows = [list(one) for one in ROWS]
    rows[row][column] = cell
    return [HEADER, *rows]


FORMS = {
    "plain": {"Data": [HEADER, *ROWS]},
    "titles and units": {
        "Data": [
            ["Boiler 1"],
            *NOTES,
            [],
            HEADER,
            [None, "°C", None, None],
            *ROWS,
            [],
            ["Total", 9],
        ]
    },
    "away from the corner": {"Data": [[], *([None, None, *row] for row in [HEADER, *ROWS])]},
    "a wrapped header": {"Data": [["Timestamp", "Obs\n(°C)", "Act", "Done"], *ROWS]},
    "a number as text": {"Data": changed(0, 1, " 71.5")},
    "a decimal comma as text": {"Data": changed(0, 1, "71,5")},
    "other sheets": {
        "Notes": NOTES,
        "Empty": [],
        "hidden": [HEADER, ROWS[0]],
        "D": [HEADER, *ROWS],
    },
    "dates beside times": {
        "Data": [
            ["Date", "Time", *HEADER[1:]],
            *([at.date(), at.time(), *row] for at, *row in ROWS),
        ]
    },
}


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("form", FORMS)
def test_a_sheet_gives_the_steps_of_its_csv(tmp_path, form):
    path = workbook(tmp_path / "log.xlsx", **FORMS[form])
    read = Read(path)
    read.assert_equals(Read(csv(tmp_path, AS_TEXT)))
    read.assert_equals(Read(path, read.data.inferred_schema()))


@pytest.mark.parametrize("name", ["log.xlsm", "LOG.XLS"])
def test_the_content_says_what_a_file_is(tmp_path, name):
    from_text = Read(csv(tmp_path, AS_TEXT, name))
    Read(workbook(tmp_path / name, **FORMS["plain"])).assert_equals(from_text)


def test_an_open_document(tmp_path):
    def cell(value):
        text = ""
        if isinstance(value, str):
            kind, text = '"string"', f"<text:p>{value}</text:p>"
        elif isinstance(value, datetime):
            kind = f'"date" office:date-value="{value.isoformat()}"'
        else:
            kind = f'"float" office:value="{float(value)}"'
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    rows = (
        f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in [HEADER, *ROWS]
    )
    with zipfile.ZipFile(tmp_path / "log.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml", f'<table:table table:name="Data">{"".join(rows)}</table:table>'
        )
    Read(tmp_path / "log.ods").assert_equals(Read(csv(tmp_path, AS_TEXT)))


def test_a_binary_workbook(tmp_path):
    def record(kind, content=b""):
        head = [kind] if kind < 128 else [kind % 128 + 128, kind // 128]
        return bytes([*head, len(content)]) + content

    def text(words):
        return struct.pack("<I", len(words)) + words.encode("utf-16-le")

    def cell(column, value):
        place = struct.pack("<II", column, isinstance(value, datetime))  # Style 1 is a date's.
        if isinstance(value, datetime):
            value = (value - datetime(1899, 12, 30)) / timedelta(days=1)
        if isinstance(value, str):
            return record(6, place + text(value))
        if isinstance(value, bool):
            return record(4, place + bytes([value]))
        return record(5, place + struct.pack("<d", value))

    sheet = [record(129), record(148, struct.pack("<4I", 0, 4, 0, 3)), record(145)]
    for number, row in enumerate([HEADER, *ROWS]):
        sheet += [record(0, struct.pack("<I21x", number)), *map(cell, range(4), row)]
    formats = [record(47, struct.pack("<2H12x", 0, code)) for code in (0, 22)]
    entry = record(156, struct.pack("<II", 0, 1) + text("rId1") + text("Data"))
    parts = {
        "workbook.bin": [record(131), record(143), entry, record(144), record(132)],
        "styles.bin": [record(617, struct.pack("<I", 2)), *formats, record(618)],
        "worksheets/sheet1.bin": [*sheet, record(146), record(130)],
        "_rels/workbook.bin.rels": [b'<Relationship Id="rId1" Target="worksheets/sheet1.bin"/>'],
    }
    with zipfile.ZipFile(tmp_path / "log.xlsb", "w") as file:
        link = f'<Relationship Type="{DOCUMENT}" Target="xl/workbook.bin"/>'
        file.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        for name, records in parts.items():
            file.writestr(f"xl/{name}", b"".join(records))
    Read(tmp_path / "log.xlsb").assert_equals(Read(csv(tmp_path, AS_TEXT)))


def test_durations_are_times(tmp_path):
    rows = [[time(23), 0, 0], [timedelta(hours=24), 1, 0], [timedelta(hours=25, seconds=1.5), 2, 0]]
    read = Read(workbook(tmp_path / "log.xlsx", Data=[["time", "obs", "act"], *rows]))
    assert read["timestamp"] == [82800, 86400, 90001.5]


@pytest.mark.parametrize("column", [1, 2])
@pytest.mark.parametrize("cell", [None, "#DIV/0!", "#N/A"])
def test_an_empty_or_wrong_cell_is_named_by_its_sheet_and_row(tmp_path, cell, column):
    path = workbook(tmp_path / "log.xlsx", Data=[[], ["Boiler 1"], *changed(1, column, cell)])
    with pytest.raises(InputError, match=rf"\(sheet 'Data'\), row 5, column '{HEADER[column]}'"):
        Read(path)
    assert Read(path, {"missing": "split"})["ids"] == [0, 1, 1]


@pytest.fixture
def months(tmp_path):
    sheets = {"Notes": NOTES, "M1": [HEADER, *ROWS[:2]], "M2": [HEADER, *ROWS[2:]]}
    return workbook(tmp_path / "log.xlsx", **sheets)


@pytest.mark.parametrize("sheet", [["M2", "m1"], "M*"])
def test_several_sheets_are_one_log_only_if_the_schema_says_so(tmp_path, months, sheet):
    with pytest.raises(InputError, match=r"tables in the sheets 'M1', 'M2'.*`sheet: M1`"):
        Read(months)
    assert Read(months, {"sheet": "M1"})["action"] == [1, 0]
    Read(months, {"sheet": sheet}).assert_equals(Read(csv(tmp_path, AS_TEXT)))


def test_the_schema_shows_which_sheet_is_meant(tmp_path):
    sheets = {"Lab": [["pH", "Brix"], [7, 12]], "Line": [["temp", "valve"], [70, 1], [71, 0]]}
    read = Read(
        workbook(tmp_path / "log.xlsx", **sheets), {"observation": "temp", "action": "valve"}
    )
    assert read["observation"] == [70, 71]
    assert "(sheet 'Line')" in read.notes["chosen_sheet"].message


def test_a_folder_of_workbooks_and_a_workbook_beside_other_tables(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=[HEADER, *ROWS[:2]])
    workbook(tmp_path / "b.xlsx", Data=[HEADER, *ROWS[2:]])
    (tmp_path / "~$a.xlsx").write_bytes(b"Excel has the file open")
    from_workbooks = Read(tmp_path)
    csv(tmp_path, AS_TEXT)
    (read := Read(tmp_path)).assert_equals(from_workbooks)
    assert "'a.xlsx', 'b.xlsx'. A workbook beside" in read.notes["skipped_files"].message


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"sheet": "Note"}, "no sheet 'Note'. Did you mean 'Notes'"),
        ({"sheet": "M1", "encoding": "cp1252"}, "is not text"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(months, schema, cause):
    with pytest.raises(InputError, match=cause):
        Read(months, schema)


def test_a_sheet_of_no_workbook_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not a workbook"):
        Read(csv(tmp_path, AS_TEXT), {"sheet": "Data"})


def test_a_damaged_workbook_is_refused(tmp_path, months):
    months.write_bytes(months.read_bytes()[:-200])
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600))
    for path in (months, tmp_path / "old.xls"):
        with pytest.raises(InputError, match=r"is damaged|cannot be read as a workbook"):
            Read(path)
