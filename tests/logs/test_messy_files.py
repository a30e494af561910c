"""A table as people really save it gives what a clean one gives."""

import re

import pytest

from rbtool import InputError
from tests.logs.support import Read, csv

CLEAN = "obs_0,obs_1,action,reward,done\n1.5,-2,0,0.25,0\n1200.5,4,1,1,1\n5,6,1,2,0\n"
HEADER, *ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

VARIANTS = {
    "semicolons and decimal commas": GERMAN,
    "points between thousands": GERMAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows code page": CLEAN.replace("obs_1", "obs_1 (°C)").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper().replace("OBS_", "Obs "),
    "stray spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": "".join(f'"{row}"\n'.replace(",", '", "') for row in [HEADER, *ROWS]),
    "index column": f",{HEADER}\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS)),
    "row names": f"{HEADER}\n" + "".join(f"{i + 1},{row}\n" for i, row in enumerate(ROWS)),
    "words for flags": CLEAN.replace(",0\n", ",no\n").replace(",1\n", ",TRUE\n"),
    "points in whole numbers": CLEAN.replace(",1,", ",1.0,").replace(",1\n", ",1.0\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": f"Plant 7, line 2, March\nDate,2024-03-01,,,\n\n{CLEAN}",
    "separator line": f"sep=;\n{GERMAN}",
    "units": CLEAN.replace("done\n", "done\nm,m/s,,EUR,\n"),
    "comments and totals": CLEAN.replace("\n5", "\n# restarted, twice\n5") + "Total,8,2,3.25,1\n",
    "joined files": CLEAN.replace("\n5", f"\n{HEADER}\n5"),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("done,", "done"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "numpy scalars": "\n".join(
        [HEADER, *(re.sub(r"[^,]+", r"np.float64(\g<0>)", r) for r in ROWS)]
    ),
    "numpy flags": CLEAN.replace(",0\n", ",np.False_\n").replace(",1\n", ",np.True_\n"),
    "torch scalars": CLEAN.replace(",1,", ",\"tensor(1, device='cuda:0')\",").replace(
        "0.25", "tensor(0.25)"
    ),
    "not done": "obs_0,obs_1,action,reward,not_done\n1.5,-2,0,0.25,1\n1200.5,4,1,1,0\n5,6,1,2,1\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "savetxt": "# " + CLEAN.replace(",", " "),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.usefixtures("any_chunk_size")
def test_variants(tmp_path, name):
    content = VARIANTS[name]
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    read = Read(tmp_path / "log")
    assert read["observation"] == [[1.5, -2], [1200.5, 4], [5, 6]]
    read.assert_equals(Read(csv(tmp_path, CLEAN)))


@pytest.mark.parametrize(
    "cell",
    [
        "[ 1.5e+00 -2.\n  3. ]",
        "[1.5, -2, 3]",
        "(1.5,-2,3)",
        "1.5 -2 3",
        "1.5;-2;3",
        "[1,5; -2; 3]",
        "[[1.5], [-2], [3]]",
        "array([ 1.5, -2. ,  3. ], dtype=float32)",
        "tensor([ 1.5, -2.,  3.], device='cuda:0')",
        "[np.float64(1.5), np.float64(-2.0), np.float64(3.0)]",
    ],
)
@pytest.mark.usefixtures("any_chunk_size")
def test_vectors_in_one_cell(tmp_path, cell):
    path = csv(tmp_path, f'state,action / "{cell}",0 / "{cell}",1')
    assert Read(path)["observation"] == [[1.5, -2, 3]] * 2


def test_printed_ids_labels_and_flags(tmp_path):
    rows = 'np.int64(7),"[np.True_, np.False_]",np.str_(\'up\') / 7,"[np.False_, np.True_]",down'
    read = Read(csv(tmp_path, f"episode,obs,action / {rows}"))
    assert (read["ids"], read["observation"]) == ([0, 0], [[1, 0], [0, 1]])
    assert read.data.metadata.action_labels == ["down", "up"]


def test_a_label_is_recorded_without_its_padding_or_colour(tmp_path):
    read = Read(csv(tmp_path, "obs,action / 1,\x1b[32mup\x1b[0m / 2,down\0 / 3,up"))
    assert (read.data.metadata.action_labels, read["action"]) == (["down", "up"], [1, 0, 1])


def test_json_lines_in_a_code_fence(tmp_path):
    path = csv(tmp_path, '```json / {"obs": 1, "action": 0} / {"obs": 2, "action": 1} / ```')
    assert Read(path)["observation"] == [1, 2]


def test_an_empty_file_is_called_empty(tmp_path):
    (tmp_path / "log.csv").touch()
    with pytest.raises(InputError, match=r"log\.csv is empty"):
        Read(tmp_path / "log.csv")


def test_what_was_skipped_is_said(tmp_path):
    notes = Read(csv(tmp_path, "Title / obs;action / 1,5;0 /  / 2;1 / Total;1")).notes
    assert "semicolons between cells, decimal commas, the header in row 2" in (
        notes["table_layout"].message
    )
    assert "1 blank row, first at" in notes["skipped_rows"].message
    assert "1 total row" in notes["skipped_rows"].message


def test_a_comma_before_three_digits_needs_a_schema(tmp_path):
    path = csv(tmp_path, "obs;action / 1,250;0 / 2,500;1")
    with pytest.raises(InputError, match=r"row 2, column 'obs'.*decimals or thousands"):
        Read(path)
    assert Read(path, {"decimal": ","})["observation"] == [1.25, 2.5]
    assert Read(path, {"decimal": "."})["observation"] == [1250, 2500]


def test_other_encodings_take_a_schema(tmp_path):
    (tmp_path / "log").write_bytes("温度,action\n1,0\n".encode("shift_jis"))
    assert Read(tmp_path / "log", {"encoding": "shift_jis", "observation": "温度"})["action"] == [0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("12 kg,0,x", "row 6, column 'obs': '12 kg' is not a number"),
        ("(1.5),0,x", r"row 6, column 'obs': '\(1.5\)' is not a number"),
        (",0,x", "row 6, column 'obs': the cell is empty"),
        ("#N/A,0,x", "row 6, column 'obs': the cell is empty"),
        ("1,5,0,x", "row 6 has 4 cells, and the header has 3"),
        ("1,0", "row 6 has 2 cells, and the header has 3"),
    ],
)
@pytest.mark.usefixtures("any_chunk_size")
def test_errors_give_the_row_that_an_editor_shows(tmp_path, row, message):
    path = csv(tmp_path, f'Title / obs,action,note / 1,0,"two / lines" /  / {row} / 3,0,x')
    with pytest.raises(InputError, match=message):
        Read(path)
