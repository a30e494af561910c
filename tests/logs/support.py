"""Writing small logs, and reading their steps as lists."""

import numpy as np
import openpyxl

from rbtool.data.steps import concatenate, dotted
from rbtool.sources import open_source


class Read:
    """A source's steps, with each field as a list."""

    def __init__(self, source, schema=None):
        self.data = open_source(source, schema)
        self.arrays = {dotted(k): v for k, v in concatenate(list(self.data.chunks())).items()}
        self.notes = {note.kind: note for note in self.data.notes}

    def __getitem__(self, name):
        name = "collector.traj_ids" if name == "ids" else name
        rows = self.arrays[name] if name in self.arrays else self.arrays[f"next.{name}"]
        return (rows.reshape(-1) if rows.size == len(rows) else rows).tolist()

    def assert_equals(self, other):
        assert self.arrays.keys() == other.arrays.keys()
        for name, rows in self.arrays.items():
            np.testing.assert_array_equal(rows, other.arrays[name], name, strict=True)


def csv(folder, rows, name="log.csv"):
    """Write a file whose rows are separated by ' / ' in the text, and return its path."""
    (folder / name).write_text(rows.replace(" / ", "\n") + "\n", encoding="utf-8")
    return folder / name


def as_npz(path, **arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def workbook(path, **sheets):
    """Write each list of rows as a sheet. One whose name starts with "hidden" is."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name.startswith("hidden") else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
